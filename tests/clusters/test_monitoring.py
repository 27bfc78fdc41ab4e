"""A pserver as Prometheus' and gRPC's own clients see it."""

import http.client
import re
import socket
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import cleave
from cleave import nn, optim
from support.command import cleave_command, wait_until
from support.jobs import ThreadJob

TABLE = "user/emb"


def model():
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table(TABLE, dim=2), cleave.input("ids", [None], "int64"))
        optim.SGD(0.1).minimize(nn.mean(rows))
    return program


def scrape(address):
    connection = http.client.HTTPConnection(address, timeout=10)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def test_metrics_follow_the_job(capfd, tmp_path):
    job = ThreadJob(trainers=2, pservers=2, metrics="127.0.0.1:0")
    pages = re.findall(r"has its metrics at http://(\S+)/metrics", capfd.readouterr().err)

    def step_twice(cluster):
        with cleave.Trainer(
            model(), cluster=cluster, checkpoint_dir=tmp_path, checkpoint_every=2
        ) as trainer:
            trainer.step({"ids": np.arange(10)})
            trainer.step({"ids": np.arange(20, 25) + 5 * trainer.rank})
            if trainer.rank == 1:
                waiting = ("cleave_waiting_trainers", "0")
                for page in pages:
                    wait_until(lambda page=page: scrape(page)["cleave_idle_seconds",] > 0.6)
                    seen.append(scrape(page))
                    assert seen[-1][waiting] == 1
            trainer.step({"ids": np.arange(1)})

    seen = []
    job.run(step_twice)
    assert sum(page["cleave_table_rows", "0", TABLE] for page in seen) == 20
    assert seen[0]["cleave_saved_step", "0"] == 2
    for index, page in enumerate(seen):
        assert page["cleave_pserver_info", str(index), job.addresses[index]] == 1
        assert (page["cleave_steps_total", "0"], page["cleave_samples_total", "0"]) == (2, 30)
        assert (page["cleave_trainers", "present"], page["cleave_trainers", "lost"]) == (2, 0)
        assert page["cleave_table_bytes", "0", TABLE] >= 8 * page["cleave_table_rows", "0", TABLE]
        assert page["cleave_received_bytes_total",] > 100 < page["cleave_sent_bytes_total",]


@pytest.mark.parametrize("placement", [["--pservers", 2], ["--colocate"]], ids=str)
def test_the_pservers_of_a_host_take_the_next_free_ports(placement):
    script = "import cleave; cleave.KVStore('dist_sync').barrier()"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        call = ["launch", "--trainers", 2, *placement, "--", sys.executable, "-c", script]
        job = cleave_command(*call, env={"CLEAVE_METRICS": f"127.0.0.1:{port}"})
    found = dict(re.findall(r"cleave: pserver (\d) .* at http://127.0.0.1:(\d+)/", job.stderr))
    assert sorted(found) == ["0", "1"] and found["0"] != found["1"]
    assert all(port < int(each) < port + 256 for each in found.values())


def test_metrics_at_an_address_of_another_host_are_refused():
    with pytest.raises(cleave.Error, match=r"CLEAVE_METRICS.*cannot listen on 192\.0\.2\.1"):
        cleave.serve(cluster=cleave.Cluster(metrics="192.0.2.1:9400"))


def test_the_health_service_needs_no_token_and_leaves_the_job_alone():
    job = ThreadJob(trainers=1, pservers=1)
    with grpc.insecure_channel(job.addresses[0], [("grpc.enable_http_proxy", 0)]) as channel:
        health = health_pb2_grpc.HealthStub(channel)

        def check(service):
            return health.Check(health_pb2.HealthCheckRequest(service=service), timeout=10).status

        def code_of(call):
            with pytest.raises(grpc.RpcError) as raised:
                call()
            return raised.value.code()

        assert check("") == check("cleave.Pserver") == health_pb2.HealthCheckResponse.SERVING
        assert code_of(lambda: check("other")) == grpc.StatusCode.NOT_FOUND
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=10)
        assert code_of(lambda: next(watch)) == grpc.StatusCode.UNIMPLEMENTED
        raw = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert code_of(lambda: raw(b"\xff", timeout=10)) == grpc.StatusCode.INVALID_ARGUMENT

        def step(cluster):
            with cleave.Trainer(model(), cluster=cluster) as trainer:
                trainer.step({"ids": np.arange(3)})
                return check(""), trainer.row_count(TABLE)

        assert job.run(step) == [(health_pb2.HealthCheckResponse.SERVING, 3)]
        assert code_of(lambda: check("")) == grpc.StatusCode.UNAVAILABLE
