"""`cleave serve` with plain JSON: its answers, its refusals, its limits and its end."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.command import cleave_command, wait_until
from support.serving import Server, ask, predicted, reply_on, train, write_lines

TOKEN = "a-token-of-these-tests"


def head_of(size, more=""):
    return f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n{more}\r\n".encode()


def test_scores_are_those_of_cleave_predict(server, rows, expected):
    reply = server.predict(rows)
    assert (list(reply), reply["step"]) == (["predictions", "step"], 20)
    assert_array_equal(np.float32(reply["predictions"]), expected)
    assert server.predict([]) == {"predictions": [], "step": 20}


def test_one_user_and_many_items_are_one_request(server, run, rows):
    items = [{"item": row["item"], "price": row["price"]} for row in rows]
    joined = predicted(run, [rows[0] | item for item in items])
    assert server.predict(items, shared=rows[0])["predictions"] == joined


def test_nan_is_a_missing_number(server, rows):
    nan, null = ([rows[0] | {"price": price}] for price in (float("nan"), None))
    assert server.predict(nan) == server.predict(null)


@pytest.mark.parametrize("labels", ["size", "click,size"])
def test_classes_and_labels_are_laid_out_as_by_cleave_predict(rows, tmp_path, labels):
    rows = [row | {"size": ["S", 'M"', "L"][int(row["user"][1:]) % 3]} for row in rows]
    run = train(tmp_path / "run", write_lines(tmp_path / "a.jsonl", rows * 4), "--label", labels)
    with Server(run) as server:
        reply = server.predict(rows)
        assert reply["predictions"] == predicted(run, rows)
        assert reply.get("labels", ["size"]) == labels.split(",")
        all_classes = server.predict(rows, probabilities=True)["predictions"]
        assert all_classes == predicted(run, rows, "--probabilities")


def test_many_clients_each_get_their_own_answers(server, rows, expected):
    def client(first):
        with server.connect() as connection:
            return [ask(connection, "/predict", {"rows": rows[first:]})[1] for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        for first, replies in enumerate(pool.map(client, range(8))):
            for reply in replies:
                np.testing.assert_allclose(reply["predictions"], expected[first:], rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"rows": [{}, {"price": "cheap"}]}, "row 2, column price: expected a number"),
        ({"rows": [{"shop": {"stars": "x"}}]}, "row 1, column shop.stars: expected a number"),
        ({"rows": [{}], "shared": {"when": "soon"}}, "row 1, column when"),
        ({"rows": [{"usr": "ü1"}]}, "row 1 has the unknown column 'usr'"),
        ({"rows": [{}, 7]}, "row 2 is not an object"),
        ({"rows": {"user": "ü1"}}, '"rows" must be an array'),
        ({"rows": [], "share": {}}, "but no 'share'"),
        ({"user": "ü1"}, 'lacks "rows"'),
        (b"[]", "expected a JSON object"),
        (b"", "not valid JSON"),
        (b'{"rows": [{"user": "\xff"}]}', "not valid JSON"),
        (b'{"rows": [{"seen": ' + b"[" * 30 + b"1" + b"]" * 30 + b"}]}", "more than 32 levels"),
        (b"[" * 100_000 + b"]" * 100_000, "more than 32 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why_and_the_connection_goes_on(server, body, message):
    with server.connect() as connection:
        status, reply = ask(connection, "/predict", body)
        assert status == 400
        assert message in reply["error"]
        kept = connection.sock
        assert ask(connection, "/predict", {"rows": [{}]})[0] == 200
        assert connection.sock is kept


def test_the_deepest_json_is_taken(server):
    body = b'{"rows": [{"seen": ' + b"[" * 29 + b"1" + b"]" * 29 + b"}]}"
    assert server.ask("/predict", body)[1] == server.predict([{"seen": [1]}])


def test_what_is_no_prediction_gets_its_own_status(server):
    assert server.ask("/predict")[0] == server.ask("/metrics", b"{}")[0] == 405
    assert server.ask("/")[0] == server.ask("/v2/models/other/ready")[0] == 404
    assert server.ask("/predict", b"{}", {"Content-Encoding": "gzip"})[0] == 415
    assert server.ask("/predict", b"{}", {"Cookie": "x" * 20_000})[0] == 431
    with server.open_socket() as connection:
        connection.sendall(b"hello there\r\n\r\n")
        assert reply_on(connection)[0] == 400


def test_a_request_can_come_in_chunks_or_after_leave_or_behind_another(server, rows):
    body, reply = json.dumps({"rows": rows[:2]}).encode(), server.predict(rows[:2])
    assert server.ask("/predict", iter([body[:9], body[9:]])) == (200, reply)
    with server.open_socket() as connection:
        connection.sendall(head_of(len(body), "Expect: 100-continue\r\n"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body + head_of(len(body), "Connection: close\r\n") + body)
        assert connection.makefile("rb").read().count(b'"step":20') == 2


def test_health_and_metrics(server, rows):
    assert server.ask("/v2/health/live") == (200, {"live": True})
    assert server.ask("/v2/health/ready") == (200, {"ready": True})

    def counts():
        bad = server.metric("requests_total", protocol="http", code="400")
        return np.array(
            [server.metric("rows_total"), server.metric("prediction_seconds_count"), bad]
        )

    before = counts()
    server.predict(rows)
    server.ask("/predict", b"{")
    assert list(counts() - before) == [len(rows), 1, 1]
    assert (server.metric("step"), server.metric("requests_under_way")) == (20, 0)


@pytest.fixture(scope="module")
def limited(run):
    with Server(run, "--max-bytes", "100K", "--max-rows", 5, "--max-requests", 2) as started:
        yield started


def test_a_request_that_is_too_large_is_refused(limited):
    def refusal(body):
        status, reply = limited.ask("/predict", body)
        assert status == 413
        return reply["error"]

    assert len(limited.predict([{}] * 5)["predictions"]) == 5
    assert "6 rows, and the limit is 5" in refusal({"rows": [{}] * 6})
    assert limited.ask("/predict", b'{"rows": []}'.ljust(102_400))[0] == 200
    for body in (b" " * 102_401, b" " * 20_000_000, iter([b" " * 60_000] * 2)):
        assert "more than 102400 bytes" in refusal(body)
    assert "shared cells" in refusal({"rows": [{}] * 5, "shared": {"seen": "a " * 15_000}})
    with limited.open_socket() as connection:
        connection.sendall(head_of(10**12))
        assert reply_on(connection)[0] == 413


def test_past_the_limit_of_requests_it_refuses_and_stays_healthy(limited):
    body = b'{"rows": [{}]}'.ljust(70_000)
    with limited.open_socket() as first, limited.open_socket() as second:
        for connection in (first, second):
            connection.sendall(head_of(len(body)))
        wait_until(lambda: limited.metric("requests_under_way") == 2)
        status, reply = limited.ask("/predict", {"rows": [{}]})
        assert (status, "--max-requests" in reply["error"]) == (503, True)
        assert limited.ask("/v2/health/ready")[0] == 200
        first.sendall(body)
        assert reply_on(first)[0] == 200
        limited.predict([{}])
    wait_until(lambda: limited.metric("requests_under_way") == 0)


def test_slow_clients_are_cut_off_and_connections_are_limited(run):
    with (
        Server(run, "--max-connections", 3, "--timeout-seconds", 1.5) as server,
        contextlib.ExitStack() as stack,
    ):
        silent, in_head, in_body, extra = (
            stack.enter_context(server.open_socket()) for _ in range(4)
        )
        in_head.sendall(b"POST /pre")
        in_body.sendall(head_of(10) + b"{")
        status, reply = reply_on(extra)
        assert (status, "--max-connections" in reply["error"]) == (503, True)
        assert reply_on(in_head)[0] == reply_on(in_body)[0] == 408
        assert silent.recv(1) == b""
        server.predict([{}])


def test_a_token_guards_all_but_health_and_metrics(run):
    with Server(run, env={"CLEAVE_SERVE_TOKEN": TOKEN}) as server:
        for given in ("", TOKEN, "Bearer ", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN[:-1]}x"):
            assert server.ask("/predict", {"rows": []}, {"Authorization": given})[0] == 401
        assert server.ask("/v2/models/clicks")[0] == 401
        assert server.ask("/predict", {"rows": []}, {"Authorization": f"bearer {TOKEN}"})[0] == 200
        assert server.ask("/v2/health/ready")[0] == server.ask("/metrics")[0] == 200
        assert TOKEN not in server.stderr


@pytest.mark.parametrize("token", ["", "short"])
def test_beyond_loopback_it_needs_a_token(run, token):
    env = {"CLEAVE_SERVE_TOKEN": token}
    ended = cleave_command("serve", run, "--listen", "0.0.0.0:0", env=env, status=1)
    assert "CLEAVE_SERVE_TOKEN" in ended.stderr


def test_it_says_why_it_cannot_start(server, run, tmp_path):
    assert "is not a run" in cleave_command("serve", tmp_path, status=1).stderr
    taken = cleave_command("serve", run, "--listen", server.address, status=1)
    assert "Address already in use" in taken.stderr


def test_a_stop_answers_the_requests_under_way(run):
    def is_refused():
        try:
            server.open_socket().close()
        except ConnectionError:
            return True
        return False

    body = b'{"rows": [{}]}'
    with Server(run) as server, server.open_socket() as busy, server.connect() as idle:
        busy.sendall(head_of(len(body)) + body[:3])
        answer = ask(idle, "/predict", body)
        server.process.send_signal(signal.SIGTERM)
        wait_until(is_refused)
        assert idle.sock.recv(1) == b""
        busy.sendall(body[3:])
        assert reply_on(busy) == answer
        server.finish(status=0, seconds=5)
