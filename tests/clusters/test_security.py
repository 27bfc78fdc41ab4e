"""What crosses the network, and who gets in. grpcio and hashlib play the other end."""

import contextlib
import hashlib
import hmac
import json
import os
import queue
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import cleave
from support.clicks import TEN_IDS, counting_model, train_and_read
from support.command import CLEAVE
from support.jobs import ThreadJob, in_thread
from support.relay import Relay

LINK = "/cleave.Pserver/Link"
DIRECT = [("grpc.enable_http_proxy", 0)]
GREETING = b"cleave" + bytes(range(32))
ONE_STEP = train_and_read(counting_model(), [[TEN_IDS]])


def eavesdrop(listen, dialled, encrypt):
    """Which secrets a relay sees of a job. It runs on a host whose address is 10.0.0.1."""
    ids = np.arange(10) * 97 + 3
    rows = np.random.default_rng(0).random((10, 8), "float32")

    def work(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster) as trainer:
            trainer.write("emb", rows, ids=ids)
            np.testing.assert_equal(trainer.read("emb", ids=ids), rows)
            assert "trainer 0" in cleave.status(relay.address, cluster)

    job = ThreadJob(1, 1, serving={"listen": f"{listen}:7001"}, encrypt=encrypt)
    with Relay(f"{listen.replace('0.0.0.0', '127.0.0.1')}:7001", at=dialled, records=True) as relay:
        job.addresses = [relay.address]
        job.run(work)
    token = os.environ["CLEAVE_TOKEN"].encode()
    secrets = {"ids": ids.tobytes(), "rows": rows.tobytes(), "token": token}
    return [name for name in secrets if secrets[name] in b"".join(relay.recorded.values())]


@pytest.mark.parametrize(
    ("listen", "dialled", "encrypt", "seen"),
    [
        ("10.0.0.1", "10.0.0.1", None, []),
        ("0.0.0.0", "10.0.0.1", None, []),
        ("0.0.0.0", "127.0.0.1", None, []),
        ("127.0.0.1", "10.0.0.1", None, []),
        ("127.0.0.1", "127.0.0.1", True, []),
        ("127.0.0.1", "127.0.0.1", None, ["ids", "rows"]),
        ("10.0.0.1", "10.0.0.1", False, ["ids", "rows"]),
    ],
    ids=str,
)
def test_what_can_be_read_on_the_way(hosts, listen, dialled, encrypt, seen):
    env = {"PYTHONPATH": str(Path(__file__).parents[1])}
    call = [__file__, json.dumps([listen, dialled, encrypt])]
    assert hosts.start(0, [sys.executable], *call, env=env).finish().json == seen


def test_status_from_another_host_says_what_does_not_fit(hosts):
    pserver = hosts.start(0, CLEAVE, "pserver", "--listen", "0.0.0.0:7001")
    pserver.running_until(lambda: pserver.stdout)

    def status(code, **env):
        return hosts.start(1, CLEAVE, "status", "node01:7001", env=env).finish(code)

    assert "refused the token" in status(1, CLEAVE_TOKEN="of another job").stderr
    assert "encrypts, and this process does not" in status(1, CLEAVE_ENCRYPT="0").stderr
    assert "awaits its first trainer" in status(0).stdout
    (only_line,) = pserver.stderr.splitlines()
    assert only_line.endswith("listens beyond loopback with TLS")


def test_a_token_that_is_easy_to_guess_is_pointed_out(hosts):
    pserver = hosts.start(
        0, CLEAVE, "pserver", "--listen", "10.0.0.1:0", env={"CLEAVE_TOKEN": "hunter2"}
    )
    pserver.running_until(lambda: pserver.stdout)
    assert "has a token of under 16 characters" in pserver.stderr
    assert "hunter2" not in pserver.stderr


@pytest.mark.parametrize(("pserver", "trainer"), [(True, None), (False, True)])
def test_a_link_has_tls_if_either_end_wants_it(pserver, trainer):
    job = ThreadJob(1, 1, encrypt=pserver)
    with Relay(job.addresses[0], records=True) as relay:
        state = job.start(ONE_STEP, 0, pservers=[relay.address], encrypt=trainer).result(60)
    job.wait()
    assert state["w"] == -1
    assert TEN_IDS["ids"].tobytes() not in relay.recorded["requests"]


def proof(token, role, challenge, binding=b""):
    key = token.encode()
    if len(key) < 32:
        key = hashlib.scrypt(key, salt=b"cleave", n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    return hmac.digest(key, role + GREETING + challenge + binding, "sha256")


def dial(channel, prove):
    """The pserver's challenge, and then its proof or else its refusal."""
    sent = queue.SimpleQueue()
    sent.put(GREETING)
    call = channel.stream_stream(LINK)(iter(sent.get, None), timeout=20)
    challenge = next(call)
    sent.put(prove(challenge))
    try:
        return challenge, next(call)
    except grpc.RpcError as error:
        return challenge, error.details()
    finally:
        sent.put(None)


@pytest.mark.parametrize("token", ["short", "of the length that Cleave's own tokens have"])
def test_a_proof_serves_for_one_connection_only(token):
    job = ThreadJob(1, 1, token=token)
    with grpc.insecure_channel(job.addresses[0], DIRECT) as channel:
        challenge, answer = dial(channel, lambda each: proof(token, b"dialler", each))
        assert answer == proof(token, b"listener", challenge)
        for wrong in (proof(token, b"dialler", challenge), answer, token.encode(), b""):
            assert "refused the token" in dial(channel, lambda _, wrong=wrong: wrong)[1]
    job.run(ONE_STEP)


def test_a_process_of_another_version_is_told_so():
    job = ThreadJob(1, 1)
    with grpc.insecure_channel(job.addresses[0], DIRECT) as channel:
        call = channel.stream_stream(LINK)(iter([b"no greeting"]), timeout=20)
        assert "speaks protocol version" in call.exception().details()
    job.run(ONE_STEP)


def test_a_proof_holds_for_the_pservers_own_certificate_only():
    job, token = ThreadJob(1, 1), os.environ["CLEAVE_TOKEN"]
    host, port = job.addresses[0].split(":")
    shown = ssl.get_server_certificate((host, int(port)))
    own = hashlib.sha256(ssl.PEM_cert_to_DER_cert(shown)).digest()
    options = [*DIRECT, ("grpc.ssl_target_name_override", "cleave")]
    tls = grpc.ssl_channel_credentials(shown.encode())
    with grpc.secure_channel(job.addresses[0], tls, options) as channel:
        challenge, answer = dial(channel, lambda each: proof(token, b"dialler", each, own))
        assert answer == proof(token, b"listener", challenge, own)
        for other in (b"", bytes(32)):
            _, refusal = dial(channel, lambda each, it=other: proof(token, b"dialler", each, it))
            assert "refused the token" in refusal
    job.run(ONE_STEP)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two self-signed certificates for 127.0.0.1."""
    made = []
    for _ in range(2):
        folder = tmp_path_factory.mktemp("tls")
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            "-subj /CN=cleave -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        made.append({"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"})
    return made


@contextlib.contextmanager
def serving_links(certificate, handle):
    """A server with TLS that is no pserver."""
    pair = [certificate[name].read_bytes() for name in ("tls_key", "tls_cert")]
    link = {"Link": grpc.stream_stream_rpc_method_handler(handle)}
    handlers = [grpc.method_handlers_generic_handler("cleave.Pserver", link)]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([tuple(pair)]))
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def test_a_server_without_the_token_is_told_nothing(certificates):
    heard = []

    def echo(messages, context):
        heard.extend(str(value).encode() for _, value in context.invocation_metadata())
        for message in messages:
            heard.append(message)
            yield message[-32:]

    with (
        serving_links(certificates[0], echo) as address,
        pytest.raises(cleave.Error, match="cannot prove that it has the token"),
    ):
        ONE_STEP(cleave.Cluster([address], encrypt=True))
    assert [len(message) for message in heard[-2:]] == [len(GREETING), 32]
    assert os.environ["CLEAVE_TOKEN"].encode() not in b"".join(heard)


def test_a_server_in_between_cannot_pass_the_proofs_on(certificates):
    job = ThreadJob(1, 1)

    def pass_on(messages, context):
        with grpc.insecure_channel(job.addresses[0], DIRECT) as channel:
            try:
                yield from channel.stream_stream(LINK)(messages)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

    with (
        serving_links(certificates[0], pass_on) as address,
        pytest.raises(cleave.Error, match="refused the token"),
    ):
        ONE_STEP(cleave.Cluster([address], encrypt=True))
    job.run(ONE_STEP)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_lets_in_only_those_with_the_right_certificates(certificates, mutual):
    own, other = certificates
    authority = {"tls_ca": own["tls_cert"]}
    job = ThreadJob(1, 1, **own | (authority if mutual else {}))
    strangers = [
        ({}, "without CLEAVE_TLS_CA"),
        ({"encrypt": True}, "without CLEAVE_TLS_CA"),
        ({"tls_ca": other["tls_cert"]}, "not vouch"),
        (authority | own | {"token": "of another job"}, "refused the token"),
    ]
    if mutual:
        strangers += [(authority, "CLEAVE_TLS_CERT and"), (authority | other, "no pserver answers")]
    asked = [
        (in_thread(cleave.status, job.addresses[0], cleave.Cluster(dead_seconds=3, **each)), cause)
        for each, cause in strangers
    ]
    for answer, cause in asked:
        assert cause in str(answer.exception(30))
    trusted = authority | ({} if mutual else dict.fromkeys(own))
    assert job.start(ONE_STEP, 0, **trusted).result(60)["w"] == -1
    job.wait()


@pytest.mark.parametrize(
    ("served", "trusted", "host", "cause"),
    [
        (0, 1, "127.0.0.1", "CLEAVE_TLS_CA does not vouch for"),
        (0, 0, "localhost", "not made out to that host"),
        (None, 0, "127.0.0.1", "does not use TLS"),
    ],
)
def test_a_trainer_does_not_wait_for_tls_that_cannot_work(
    certificates, served, trusted, host, cause
):
    job = ThreadJob(1, 1, **{} if served is None else certificates[served])
    address = job.addresses[0].replace("127.0.0.1", host)
    authority = certificates[trusted]["tls_cert"]
    with pytest.raises(cleave.Error, match=f"pserver 0 .*{cause}"):
        job.start(ONE_STEP, 0, pservers=[address], tls_ca=authority).result(20)
    job.start(ONE_STEP, 0, tls_ca=job.settings.get("tls_cert")).result(60)
    job.wait()


def test_certificates_that_cannot_work_are_refused(certificates):
    own, other = certificates
    for files, cause in [
        (own | {"tls_key": other["tls_key"]}, "certificate or key is not valid"),
        (own | {"tls_cert": own["tls_key"]}, "the TLS certificate is not valid"),
        (own | {"tls_ca": own["tls_key"]}, "the TLS authority is not valid"),
    ]:
        with pytest.raises(cleave.Error, match=cause):
            cleave.serve(cluster=cleave.Cluster(**files))


def test_a_probe_needs_no_tls_and_a_silent_connection_holds_nobody_up(certificates):
    job = ThreadJob(1, 1, tls_ca=certificates[0]["tls_cert"], **certificates[0])
    host, port = job.addresses[0].split(":")
    with (
        socket.create_connection((host, int(port))),
        grpc.insecure_channel(job.addresses[0], DIRECT) as channel,
    ):
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
        job.run(ONE_STEP)


if __name__ == "__main__":
    print(json.dumps(eavesdrop(*json.loads(sys.argv[1]))))
