"""A job that stops at gates, so that a test can strike it at known steps."""

import re

import numpy as np

import cleave
from cleave import nn, optim
from support.command import wait_until
from support.exactness import read_state

SAMPLES = 6000
IDS = np.arange(2000)
STEPS_TO_A_GATE = 40


def model(**table):
    """Its steps take several round trips, and draw random numbers."""
    with cleave.Program(seed=5) as program:
        rows = nn.lookup(cleave.table("emb", 4, **table), cleave.input("id", [None], "int64"))
        hidden = nn.dropout(nn.batch_norm(rows + cleave.input("x", [None, 4]), name="norm"), 0.1)
        error = nn.squared_error(nn.linear(hidden, 1, name="fc"), cleave.input("y", [None, 1]))
        optim.Adam(0.02, clip_norm=1.0).minimize(nn.mean(error))
    return program


def samples():
    random = np.random.default_rng(0)
    x = random.normal(size=(SAMPLES, 4)).astype("float32")
    return {"id": random.choice(IDS, SAMPLES), "x": x, "y": x[:, :1] + x[:, 1:2]}


def dataset():
    return cleave.dataset(samples(), batch_size=16, shuffle=True)


def bits_of(program, read):
    state = read_state(program, read, {"emb": IDS})
    return {name: value.tobytes() for name, value in state.items()}


class Gates:
    """Gate n is reached after n times STEPS_TO_A_GATE steps."""

    def __init__(self, folder, count):
        self.folder, self.count = folder, count

    def callback(self):
        def wait(event):
            gate, rest = divmod(event.step, STEPS_TO_A_GATE)
            if event.kind == "progress" and not rest and gate <= self.count:
                self.wait_at(gate)

        return {"on_event": wait, "report_seconds": 0}

    def wait_at(self, gate):
        (self.folder / f"reached-{gate}").touch()
        wait_until((self.folder / f"open-{gate}").exists)

    def reach(self, gate):
        wait_until((self.folder / f"reached-{gate}").exists)

    def open(self, gate):
        (self.folder / f"open-{gate}").touch()


def train(gates=None, table=None, make_data=dataset, make_model=model, cluster=None, **options):
    """Gives the bits of every weight and slot, and the trainer's stats."""
    program = make_model(**(table or {}))
    with cleave.Trainer(program, cluster=cluster, **options) as trainer:
        trainer.train(make_data(), 2, **(gates.callback() if gates else {}))
        return bits_of(program, trainer.read) | {"samples": trainer.samples}, trainer.stats()


def train_with(options):
    return train(**options)


def status_of(address):
    try:
        return cleave.status(address)
    except cleave.Error:
        return ""


def await_view(address, processes, backups=True):
    """Until the job has settled on so many pserver processes. Gives each place's primary."""

    def settled():
        text = status_of(address)
        unsettled = ["being copied", "draining", "is spare", "no backup" if backups else "a backup"]
        if f"has {processes} pserver processes" not in text or any(w in text for w in unsettled):
            return None
        primaries = re.findall(r"pserver \d+ is at (\S+),", text)
        return primaries if len(set(primaries)) == min(processes, len(primaries)) else None

    return wait_until(settled)
