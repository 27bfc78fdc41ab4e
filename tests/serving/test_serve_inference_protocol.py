"""The Open Inference Protocol, as NVIDIA's client speaks it over HTTP and gRPC."""

import contextlib
import json
import re
import signal
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from grpc_health.v1 import health_pb2, health_pb2_grpc
from numpy.testing import assert_array_equal
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import cleave
from support.command import wait_until
from support.serving import Server, predicted, reply_on

NO_PROXY = [("grpc.enable_http_proxy", 0)]


class Client:
    def __init__(self, server, form):
        self.is_grpc, self.is_binary = form == "grpc", form == "binary"
        self.module = tritonclient.grpc if self.is_grpc else tritonclient.http
        options = {"channel_args": NO_PROXY} if self.is_grpc else {}
        self.triton = self.module.InferenceServerClient(server.address, **options)

    def close(self):
        self.triton.close()

    def infer(self, columns, model="clicks", output="prediction", **options):
        form = {} if self.is_grpc else {"binary_data": self.is_binary}
        inputs = []
        for name, array in columns.items():
            inputs.append(
                self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            )
            inputs[-1].set_data_from_numpy(array, **form)
        outputs = [self.module.InferRequestedOutput(output, **form)]
        return self.triton.infer(model, inputs, outputs=outputs, **options)

    def scores(self, columns, **options):
        return self.infer(columns, **options).as_numpy("prediction")


@pytest.fixture(params=["json", "binary", "grpc"])
def client(request, server):
    with contextlib.closing(Client(server, request.param)) as opened:
        yield opened


def texts(cells):
    return np.array(cells, object)


def columns_of(rows):
    """Lists are filled up with empty text."""
    return {
        **{name: texts([row[name] for row in rows]) for name in ("user", "item", "when")},
        "price": np.array([[row["price"] or 0] for row in rows], "float32"),
        "new": np.array([row["new"] for row in rows]),
        "seen": texts([[*row["seen"], "", "", ""][:3] for row in rows]),
        "tags": texts([str(row["tags"]) for row in rows]),
        "shop.city": texts([row["shop"]["city"] for row in rows]),
        "shop.stars": np.array([row["shop"]["stars"] for row in rows]),
    }


def test_scores_are_those_of_cleave_predict(client, run, rows):
    rows = [row | {"price": row["price"] or 0} for row in rows]
    result = client.infer(columns_of(rows), request_id="r1")
    assert_array_equal(result.as_numpy("prediction"), np.float32(predicted(run, rows))[:, None])
    reply = result.get_response(as_json=True) if client.is_grpc else result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("r1", "clicks", "20")
    assert reply["parameters"] == {"step": {"int64_param": "20"} if client.is_grpc else 20}


def test_an_input_of_one_row_is_shared(client, server, rows):
    items = [row["item"] for row in rows]
    scores = client.scores(
        {"user": texts(["ü3"]), "item": texts(items), "seen": texts([["i1"] * 2])}
    )
    plain = server.predict([{"user": "ü3", "item": item, "seen": ["i1"] * 2} for item in items])
    assert_array_equal(scores.ravel(), np.float32(plain["predictions"]))


def test_numbers_of_every_type_mean_the_same(client, server):
    plain = np.float32(server.predict([{"price": 3}, {"price": 70}])["predictions"])
    for dtype in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"):
        assert_array_equal(client.scores({"price": np.array([3, 70], dtype)}).ravel(), plain)
    assert client.scores({"price": np.float32([np.nan])}) == client.scores({"user": texts([""])})


def test_health_and_metadata(client):
    triton, as_json = client.triton, {"as_json": True} if client.is_grpc else {}
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("clicks")
    assert triton.get_server_metadata(**as_json)["version"] == cleave.__version__
    model = triton.get_model_metadata("clicks", **as_json)
    tensors = {
        each["name"]: (each["datatype"], list(map(int, each["shape"])))
        for each in model["inputs"] + model["outputs"]
    }
    assert (model["versions"], tensors.pop("prediction")) == (["20"], ("FP32", [-1, 1]))
    assert set(tensors) == set(columns_of([]))
    assert (tensors["price"], tensors["seen"]) == (("FP64", [-1, 1]), ("BYTES", [-1, -1]))


BAD, ABSENT = ("400", "StatusCode.INVALID_ARGUMENT"), ("404", "StatusCode.NOT_FOUND")
ONE = {"price": np.ones(1)}


@pytest.mark.parametrize(
    ("columns", "options", "statuses", "message"),
    [
        ({"price": texts(["1", "x"])}, {}, BAD, "row 2, column price: expected a number"),
        ({"price": np.ones((2, 2))}, {}, BAD, "row 1, column price: expected 1 numbers, got 2"),
        ({"price": np.ones(2), "new": np.ones(3)}, {}, BAD, "'price' has 2 rows.*'new' has 3"),
        ({"price": np.ones(2), "Price": np.ones(2)}, {}, BAD, "two inputs"),
        ({"prize": np.ones(2)}, {}, BAD, "unknown column 'prize'"),
        ({"price": np.ones(2, "float16")}, {}, BAD, "datatype 'FP16'"),
        ({}, {}, BAD, "no inputs"),
        (ONE, {"output": "loss"}, BAD, "the only output is 'prediction'"),
        (ONE, {"model": "other"}, ABSENT, "has the model 'clicks'"),
        (ONE, {"model_version": "19"}, ABSENT, "now 20"),
        ({"price": np.ones(10_001)}, {}, ("413", "StatusCode.RESOURCE_EXHAUSTED"), "10001 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(client, columns, options, statuses, message):
    with pytest.raises(InferenceServerException, match=message) as raised:
        client.infer(columns, **options)
    assert raised.value.status() in statuses
    assert client.scores(ONE, model_version="20").shape == (1, 1)


@pytest.mark.parametrize(
    ("change", "binary", "message"),
    [
        ({"shape": [3]}, b"", "shape [3], but 2 elements"),
        ({"shape": [2**62, 2**62], "data": []}, b"", "but 0 elements"),
        ({"shape": [-1, -2]}, b"", "shape [-1, -2]"),
        ({"data": None}, b"", 'lacks "data"'),
        ({}, b"12", "2 bytes of binary data belong to no input"),
        ({"parameters": {"binary_data_size": 9}}, b"12", "9 bytes of binary data, but 2"),
        ({"parameters": {"binary_data_size": 5}}, b"\xff\xff\xff\xffa", "ends within an element"),
    ],
)
def test_tensors_that_contradict_themselves_are_refused(server, change, binary, message):
    tensor = {"name": "user", "datatype": "BYTES", "shape": [2], "data": ["a", "b"]} | change
    text = json.dumps({"inputs": [tensor]}).encode()
    headers = {"Inference-Header-Content-Length": len(text)}
    status, reply = server.ask("/v2/models/clicks/infer", text + binary, headers)
    assert status == 400
    assert message in reply["error"]


def test_grpc_takes_typed_contents_and_the_usual_health_check(server):
    request = service_pb2.ModelInferRequest(model_name="clicks")
    request.inputs.add(name="price", datatype="INT32", shape=[2]).contents.int_contents[:] = [3, 70]
    user = request.inputs.add(name="user", datatype="BYTES", shape=[1])
    user.contents.bytes_contents.append("ü3".encode())
    plain = server.predict([{"price": 3}, {"price": 70}], shared={"user": "ü3"})["predictions"]
    with grpc.insecure_channel(server.address, NO_PROXY) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert stub.ModelInfer(request).raw_output_contents == [np.float32(plain).tobytes()]
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as raised:
            stub.RepositoryIndex(service_pb2.RepositoryIndexRequest())
        assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_grpc_has_the_token_and_the_limits_and_stops_in_good_time(run):
    def status_of(columns, **options):
        with pytest.raises(InferenceServerException) as raised:
            client.infer(columns, "my model", **options)
        return raised.value.status().removeprefix("StatusCode.")

    def message_when_released():
        assert released.wait(20)
        yield service_pb2.ModelInferRequest(
            inputs=[{"name": "price", "datatype": "INT8", "shape": [1]}],
            raw_input_contents=[b"\1"],
            model_name="my model",
        ).SerializeToString()

    released, headers = threading.Event(), {"authorization": "Bearer t"}
    options = ("--name", "my model", "--max-bytes", 1000, "--max-requests", 1)
    with (
        Server(run, *options, env={"CLEAVE_SERVE_TOKEN": "t"}) as server,
        contextlib.closing(Client(server, "grpc")) as client,
        grpc.insecure_channel(server.address, NO_PROXY) as channel,
    ):
        assert server.ask("/v2/models/my%20model/ready", None, headers)[0] == 200
        assert client.triton.is_server_ready()
        assert status_of(ONE) == "UNAUTHENTICATED"
        assert status_of({"price": np.ones(200)}, headers=headers) == "RESOURCE_EXHAUSTED"
        scores = client.scores(ONE, model="my model", headers=headers)

        infer = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        under_way = infer.future(message_when_released(), metadata=list(headers.items()))
        wait_until(lambda: server.metric("requests_under_way") == 1)
        assert status_of(ONE, headers=headers) == "UNAVAILABLE"
        server.process.send_signal(signal.SIGTERM)
        threading.Timer(0.7, released.set).start()
        reply = service_pb2.ModelInferResponse.FromString(under_way.result(20))
        assert reply.raw_output_contents == [scores.tobytes()]
        server.finish(status=0, seconds=4)


def test_a_slow_call_is_cancelled_and_a_channel_counts_as_a_connection(run):
    def no_message():
        ended.wait(20)
        yield from ()

    def status_of_a_new_connection():
        with server.open_socket() as connection, contextlib.suppress(ConnectionError):
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
            return reply_on(connection)[0]

    ended = threading.Event()
    with Server(run, "--timeout-seconds", 1.5, "--max-connections", 1) as server:
        with grpc.insecure_channel(server.address, NO_PROXY) as channel:
            with pytest.raises(grpc.RpcError) as raised:
                channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")(no_message(), 20)
            ended.set()
            assert raised.value.code() == grpc.StatusCode.CANCELLED
            with server.open_socket() as extra:
                assert reply_on(extra)[0] == 503
        wait_until(lambda: status_of_a_new_connection() == 200)


INFER = "/inference.GRPCInferenceService/ModelInfer"


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


def code_of_call(server, method, message):
    with grpc.insecure_channel(server.address, NO_PROXY) as channel:
        return channel.unary_unary(method).future(message, timeout=20).code().name


def test_a_huge_message_is_not_held(run):
    huge = bytes(400 << 20)
    with Server(run, "--max-bytes", 1000, "--max-connections", 8) as server:
        assert code_of_call(server, "/grpc.health.v1.Health/Check", b"") == "OK"
        before = peak_megabytes(server)
        assert code_of_call(server, "/grpc.health.v1.Health/Check", huge) == "OK"
        assert peak_megabytes(server) < before + 50
        assert code_of_call(server, INFER, huge) == "RESOURCE_EXHAUSTED"
        assert peak_megabytes(server) < before + 250
        assert code_of_call(server, "/grpc.health.v1.Health/Check", b"") == "OK"


def test_a_long_id_is_refused(client):
    assert client.scores(ONE, request_id="x" * 1024).shape == (1, 1)
    with pytest.raises(InferenceServerException, match="id has more than 1024 bytes"):
        client.infer(ONE, request_id="x" * 1025)


def test_a_request_of_many_small_elements_is_refused_before_it_takes_memory(run):
    count = 16_000_000
    tensor = {"name": "seen", "datatype": "INT8", "shape": [1, count]}
    text = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": count}}]}).encode()
    raw = service_pb2.ModelInferRequest(inputs=[tensor], raw_input_contents=[bytes(count)])
    typed = service_pb2.ModelInferRequest(inputs=[tensor])
    typed.inputs[0].contents.MergeFromString(b"\x1a\x80\x80\x80\x04" + bytes(1 << 23))
    with Server(run, "--threads", 1) as server:
        assert server.predict([{"seen": [1] * 200}] * 1000)
        before = peak_megabytes(server)
        headers = {"Inference-Header-Content-Length": len(text)}
        assert server.ask("/v2/models/clicks/infer", text + bytes(count), headers)[0] == 413
        empty_inputs = b"\x2a\0" * (count // 2)
        for message in (raw.SerializeToString(), typed.SerializeToString(), empty_inputs):
            assert code_of_call(server, INFER, message) == "RESOURCE_EXHAUSTED"
        assert peak_megabytes(server) < before + 150
        for body in (
            {"rows": [{"price": [1] * 2_200_000}]},
            {"rows": [{"seen": "[" + "1," * 2_200_000 + "1]"}]},
            {"rows": [{}] * 10_000, "shared": {"seen": [1] * 220}},
        ):
            status, reply = server.ask("/predict", body)
            assert status == 413
            assert "more than 2097152 elements" in reply["error"]
