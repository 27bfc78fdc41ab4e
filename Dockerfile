# An image with `cleave` and `python`, and no compiler. Put your script in an image made from it.
FROM debian:12-slim AS build
COPY scripts /cleave/scripts
RUN /cleave/scripts/install-packages build
COPY . /cleave
RUN /cleave/scripts/wheel /wheels
RUN python3 -m venv /opt/cleave && /opt/cleave/bin/pip install /wheels/*.whl

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists
COPY --from=build /opt/cleave /opt/cleave
ENV PATH=/opt/cleave/bin:$PATH
WORKDIR /app
