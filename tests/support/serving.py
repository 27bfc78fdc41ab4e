"""Raw rows, runs that are trained on them, and servers of those runs."""

import contextlib
import http.client
import io
import json
import random
import socket

from prometheus_client.parser import text_string_to_metric_families

from cleave.cli import main
from support.command import Command


def events(count, seed):
    """Rows with a column of each kind, and with gaps."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        user, price = draw.randrange(30), round(draw.uniform(1, 90), 2)
        rows.append(
            {
                "click": int(draw.random() < (0.8 if user % 2 else 0.2)),
                "user": f"ü{user}",
                "item": f"i{draw.randrange(40)}",
                "price": price if draw.random() < 0.9 else None,
                "new": draw.random() < 0.5,
                "when": f"2024-05-{draw.randrange(1, 29):02} {draw.randrange(24):02}:30:00",
                "seen": [f"i{draw.randrange(40)}" for _ in range(draw.randrange(4))],
                "tags": {f"t{draw.randrange(50)}": draw.randrange(1, 9) / 4 for _ in range(2)},
                "shop": {"city": draw.choice(["Oslo", "Lima"]), "stars": draw.uniform(1, 5)},
            }
        )
    return rows


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def output_of(*arguments):
    """Of a `cleave` command that runs in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(list(map(str, arguments))) == 0
    return printed.getvalue()


def train(run, data, *options):
    output_of("train", "--data", data, "--out", run, "--batch-size", 32, "--dim", 4, *options)
    return run


def predicted(run, rows, *options):
    """What `cleave predict` gives for a file of these rows."""
    path = write_lines(run.with_name("asked.jsonl"), rows)
    return json.loads(output_of("predict", run, "--data", path, "--json", *options))["predictions"]


class Server(Command):
    """`cleave serve` on a free port."""

    def __init__(self, run, *options, env=None):
        super().__init__("serve", run, "--listen", "127.0.0.1:0", *options, env=env)

    @property
    def address(self):
        return self.running_until(lambda: self.stdout.endswith("\n") and self.stdout.strip())

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=20))

    def open_socket(self):
        host, port = self.address.split(":")
        return socket.create_connection((host, int(port)), timeout=20)

    def ask(self, path, body=None, headers=None):
        with self.connect() as connection:
            return ask(connection, path, body, headers)

    def predict(self, rows, **fields):
        status, reply = self.ask("/predict", {"rows": rows, **fields})
        assert status == 200, reply
        return reply

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.ask("/metrics")[1])
            for sample in family.samples
            if sample.name == f"cleave_serve_{name}" and labels.items() <= sample.labels.items()
        )


def ask(connection, path, body=None, headers=None):
    """The status, and the body as JSON if it is that."""
    sent = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, sent, headers or {})
    return _read(connection.getresponse())


def reply_on(connection):
    """The same, from a socket."""
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return _read(reply)


def _read(reply):
    text = reply.read().decode()
    is_json = reply.getheader("Content-Type") == "application/json"
    return reply.status, json.loads(text) if is_json else text
