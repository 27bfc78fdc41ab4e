import pytest


@pytest.fixture(params=["shared memory", "grpc"])
def each_transport(request, monkeypatch):
    monkeypatch.setenv("CLEAVE_SHARED_MEMORY", str(int(request.param != "grpc")))
    monkeypatch.setenv("CLEAVE_THREADS", "2")
