"""A job with copies=2, each process on a host of its own, and the faults that it must survive."""

import collections
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np

from support.bridge import Bridge
from support.jobs import TESTS, Process
from support.paced import SAVE_EVERY, STEPS, Board

DEAD_SECONDS = 3
FAILOVER_SECONDS = DEAD_SECONDS / 2
PATIENCE_SECONDS = 40
PSERVERS = [f"pserver{index}" for index in range(4)]
DOOR = PSERVERS[0]
PORT = 7000  # any is free on a new host


class View:
    """What `cleave.status` says of it. A pserver that is in no job has none, and no number."""

    def __init__(self, status):
        found = re.search(r"^view (\d+) has (\d+) .*", status, re.M | re.S)
        self.text = found[0] if found else status
        self.number, self.size = map(int, found.groups()) if found else (None, 0)
        self.addresses = set(re.findall(r"[\d.]+:\d+", self.text)) if found else set()
        self.primaries = set(re.findall(r"is at (\S+),", self.text))
        self.draining = set(re.findall(r"(\S+) is draining", self.text))
        self.is_moving = "is being copied to" in self.text
        self.has_backups = bool(found) and "with no backup" not in self.text


class Chaos:
    """The seed gives the job's shape and its faults. Their exact timing is the machine's."""

    def __init__(self, stack, folder, seed):
        self.folder = folder
        self.random = random.Random(seed)
        self.first_pservers, places = self.random.choice([(2, 6), (3, 6), (3, None)])
        self.most_pservers = len(PSERVERS) if places else self.first_pservers
        self.trainers = [f"trainer{rank}" for rank in range(self.random.choice([2, 3]))]
        self.wanted = {"pserver": self.first_pservers, "trainer": len(self.trainers)}
        self.counts = collections.Counter()
        self.sure_failovers = 0
        self._living = {}
        self._may_leave = set()
        self._cut_trainers = set()  # to which it is the pservers that are dead
        self._old_saves = set()
        self._last_view = -1
        self._settled = None  # the view, once the job is whole
        self._started = 0
        self._began = time.monotonic()
        self._board = Board(folder, len(self.trainers))
        self._bridge = Bridge(stack, [*PSERVERS, *self.trainers, "operator"])
        self._door = f"{self._bridge.addresses[DOOR]}:{PORT}"
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")])),
            "CLEAVE_DEAD_SECONDS": str(DEAD_SECONDS),
            "CLEAVE_TIMEOUT_SECONDS": "60",
            "CLEAVE_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._job = {"CLEAVE_RENDEZVOUS": self._door, "CLEAVE_TRAINERS": str(len(self.trainers))}
        self._job |= {"CLEAVE_MAX_PSERVERS": str(places)} if places else {}
        self._stack = stack
        self._operator = subprocess.Popen(
            [*self._bridge.prefix("operator"), sys.executable, "-m", "support.paced"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self._environment,
        )
        stack.enter_context(self._operator)
        stack.callback(self._operator.kill)
        self._note(f"seed {seed}: {self.wanted}, CLEAVE_MAX_PSERVERS={places}")

    def run(self):
        """For each trainer that is there at the end, its state and its count of failovers."""
        for host in [*PSERVERS[: self.first_pservers], *self.trainers]:
            self._start(host, self._door)
        self._wait("the first steps", lambda: self._board.steps.min() > 0)
        self._heal()
        kinds = ["kill", "freeze", "cut", "resize", self.random.choice(["kill", "stop", "hiccup"])]
        for kind in self.random.sample(kinds, len(kinds)):
            role = self.random.choice(["pserver", "trainer"])
            if kind == "resize":
                self._resize(role)
            else:
                self._suffer(kind, role if self.wanted["trainer"] > 1 else "pserver")
            self._heal()
        if self.wanted["trainer"] == 1 and self.random.random() < 0.5:
            self._resize("trainer")
            self._heal()
        self._note("no more faults")
        self._board.hurry_until(STEPS + 1)
        for process in self._living.values():
            process.succeeds(PATIENCE_SECONDS)
        return [
            (dict(np.load(self.folder / f"state-{host[-1]}.npz")), int(self._living[host].stdout))
            for host in self._hosts("trainer")
        ]

    def story(self):
        logs = [self.folder / "faults", *sorted(self.folder.glob("*.err"))]
        return "".join(f"== {log}\n{log.read_text()}" for log in logs if log.stat().st_size)

    def _note(self, text):
        with (self.folder / "faults").open("a") as log:
            print(f"{time.monotonic() - self._began:.2f} s, step {self._step()}: {text}", file=log)

    def _step(self):
        return int(self._board.steps.max())

    def _hosts(self, role):
        return sorted(host for host in self._living if host.startswith(role))

    def _address(self, host):
        return self._living[host].stdout.strip()

    def _start(self, host, rendezvous=None):
        number = int(host[-1])
        if host in self.trainers:
            arguments = ["-m", "support.paced", self.folder]
            variables = self._job | {"CLEAVE_RANK": str(number)}
        else:
            count = max(self.first_pservers, number + 1)
            arguments = ["-m", "cleave", "pserver", "--index", number, "--pservers", count]
            arguments += ["--rendezvous", self._door if host == DOOR else rendezvous]
            variables = {}
        self._started += 1
        stem = self.folder / f"{self._started:02}-{host}"
        process = Process(arguments, self._environment | variables, stem, self._bridge.prefix(host))
        self._stack.callback(process.popen.wait)
        self._stack.callback(process.popen.kill)
        self._living[host] = process
        self._note(f"start {stem.name}")

    def _ask(self, name, host, **options):
        print(json.dumps([name, self._address(host), options]), file=self._operator.stdin)
        self._operator.stdin.flush()
        return json.loads(self._operator.stdout.readline())

    def _view(self, host):
        """It is not awaited for long, since the process may just have left."""
        view = View(self._ask("status", host, seconds=0.5) if self._address(host) else "")
        if view.number is not None and view.number > self._last_view:
            self._last_view = view.number
            self._note(f"{host} has {view.text.strip()}")
        return view

    def _reap(self):
        """A process ends only if it was asked to leave, or is a trainer that was given up."""
        for host, process in list(self._living.items()):
            status = process.popen.poll()
            if status is None:
                continue
            self._note(f"{host} has ended with status {status}")
            assert self._step() < STEPS, "the training has ended before the faults"
            last_words = process.stderr.strip().rpartition("\n")[2]
            was_told = "and the job goes on without it" in last_words
            was_given_up = status == 1 and (was_told or host in self._cut_trainers)
            has_left = host in self._may_leave and status in (0, 128 + signal.SIGTERM)
            assert was_given_up or has_left, f"{host} has ended with {status}: {last_words}"
            del self._living[host]
            self._cut_trainers.discard(host)

    def _wait(self, what, condition, every=0.03):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._reap() or not condition():
            if time.monotonic() > deadline:
                for host in self._hosts("pserver"):
                    self._note(f"{host} says: {self._ask('status', host)}")
                raise AssertionError(f"waited in vain for {what}")
            time.sleep(every)

    def _resize(self, role):
        least, most = (2, self.most_pservers) if role == "pserver" else (1, len(self.trainers))
        had = self.wanted[role]
        wanted = self.random.choice([count for count in range(least, most + 1) if count != had])
        self.wanted[role] = wanted
        self._hurry()
        answer = self._ask("resize", DOOR, **{f"{role}s": wanted})
        self._note(f"resize from {had} to {wanted} {role}s: {answer.strip()}")
        assert not answer.startswith("error"), answer
        self.counts[f"resize {role}s {'up' if wanted > had else 'down'}"] += 1
        if wanted < had:
            self._may_leave.update(self._hosts(role))
        elif role == "pserver":
            for host in [host for host in PSERVERS if host not in self._living][: wanted - had]:
                self._start(host, self._door)

    def _hurry(self):
        """A fault should meet steps under way, and not trainers that sleep between two."""
        step = self._step()
        self._board.hurry_until(step + 12)
        self._wait("a step", lambda: self._step() > step + 1, every=0.001)
        time.sleep(self.random.uniform(0, 0.004))

    def _is_saving(self):
        return any(
            not (save / "manifest.json").exists() for save in self._saves() - self._old_saves
        )

    def _saves(self):
        return set(self.folder.glob("saves/step-*"))

    def _await_moment(self):
        """Gives the view, as of just before."""
        moment = self.random.choice(["step", "save", "move"])
        view = self._settled
        self._old_saves = self._saves()  # an earlier fault may have left one unfinished
        if moment == "step":
            self._hurry()
        elif moment == "save":
            self._board.hurry_until(last := self._step() + 2 * SAVE_EVERY)
            self._wait("a save", lambda: self._is_saving() or self._step() >= last, every=0.0005)
        else:
            self._resize("pserver")
            before = view.number

            def has_begun():
                nonlocal view
                view = self._view(DOOR)
                return view.number not in (None, before)

            self._wait("a move", has_begun, every=0.002)
            self._board.hurry_until(self._step() + 12)
        return view

    def _suffer(self, kind, role):
        # The first of its kind has more duties, and so gets more of the faults.
        is_first, lot, with_trainer, at_once = (self.random.random() for _ in range(4))
        view = self._await_moment()

        def choose(role):
            hosts = self._hosts(role)
            if role == "pserver":
                hosts = [host for host in hosts if self._address(host) in view.addresses]
            return hosts[0 if is_first < 0.3 else int(lot * len(hosts))]

        victims = {choose(role): kind}
        if role == "pserver" and self.wanted["trainer"] > 1 and with_trainer < 0.25:
            victims[choose("trainer")] = self.random.choice(["kill", "freeze", "cut"])
            self.counts["a pserver and a trainer at once"] += 1
        addresses = {host: self._address(host) for host in victims if host in PSERVERS}
        for host, fault in victims.items():
            self._strike(fault, host, view)
        self._board.hurry_until(0)

        if list(victims.values()) == ["hiccup"]:
            time.sleep(self.random.uniform(0.3, 1.1) * FAILOVER_SECONDS)
        elif list(victims.values()) != ["kill"] or at_once < 0.5:
            self._go_on_without(set(addresses.values()))
        for host, fault in victims.items():
            self._undo(fault, host)
        if kind == "hiccup":  # the others may be about to give it up
            time.sleep(FAILOVER_SECONDS)

    def _strike(self, kind, host, view):
        process, address = self._living[host], self._address(host)
        during = ["a save"] * self._is_saving() + ["a move"] * view.is_moving
        if kind == "cut":
            self._bridge.set_link(host, "down")
        else:
            signals = {"kill": signal.SIGKILL, "stop": signal.SIGTERM}
            process.signal(signals.get(kind, signal.SIGSTOP))
        self._note(f"{kind} {host}, during {' and '.join(during) or 'the steps'}")
        assert 0 < self._step() < STEPS, "the fault has missed the training"
        self.counts.update([f"{kind} {host[:-1]}", *(f"during {each}" for each in during)])
        if host.endswith("0"):
            self.counts[f"to {host}"] += 1
        if kind == "kill":
            self._living.pop(host).popen.wait()
        if kind == "stop":
            self._may_leave.add(host)
        if host in self.trainers:
            self.sure_failovers += kind not in ("hiccup", "stop")
            self._cut_trainers.update([host] if kind == "cut" else [])
        elif kind not in ("hiccup", "stop"):
            self.sure_failovers += address in view.primaries - view.draining

    def _go_on_without(self, addresses):
        def have_gone():
            others = [h for h in self._hosts("pserver") if self._address(h) not in addresses]
            views = map(self._view, others)
            return any(view.number is not None and not view.addresses & addresses for view in views)

        self._wait(f"a view without {addresses}", have_gone, every=0.1)
        step = self._step()
        self._wait("steps without the victim", lambda: self._step() > step + 5)
        self._note("the job has gone on")

    def _undo(self, kind, host):
        if kind == "cut":
            self._bridge.set_link(host, "up")
        elif kind in ("freeze", "hiccup"):
            self._living[host].signal(signal.SIGCONT)
        if kind == "stop" or (host in self.trainers and kind in ("cut", "freeze")):
            self._wait(f"the end of {host}", lambda: host not in self._living)

    def _pservers_are_whole(self):
        """Starts one that is missing. All must agree, since one that was away has an old view."""
        hosts = self._hosts("pserver")
        views = dict(zip(hosts, map(self._view, hosts), strict=True))
        if len(hosts) < self.wanted["pserver"] or DOOR not in hosts:
            members = [h for h, v in views.items() if self._address(h) in v.addresses - v.draining]
            if members:
                missing = next(host for host in PSERVERS if host not in hosts)
                self._start(missing, self._address(members[0]))
            return False
        view = self._settled = views[DOOR]
        return (
            len({each.number for each in views.values()}) == 1
            and view.addresses == set(map(self._address, hosts))
            and view.size == len(hosts) == self.wanted["pserver"]
            and view.has_backups
            and not (view.is_moving or view.draining)
        )

    def _heal(self):
        """Until the job has the processes that it should have, and can lose any of them."""

        def trainers_are_at_work():
            missing = [host for host in self.trainers if host not in self._living]
            for host in missing[: max(self.wanted["trainer"] - len(self._hosts("trainer")), 0)]:
                self._start(host)
            steps = [self._board.steps[int(host[-1])] for host in self._hosts("trainer")]
            return len(steps) == self.wanted["trainer"] and min(steps) > step + 2

        self._wait("every pserver and its backup", self._pservers_are_whole, every=0.1)
        step = self._step()
        self._wait("every trainer", trainers_are_at_work)
        self._wait("every pserver and its backup", self._pservers_are_whole, every=0.1)
        self._may_leave.clear()
        self._note("the job is whole")


@contextlib.contextmanager
def chaos(folder, seed):
    """A failure comes with the list of the faults, and with what each process has said."""
    with contextlib.ExitStack() as stack:
        job = Chaos(stack, folder, seed)
        try:
            yield job
        except Exception as error:
            error.add_note(job.story())
            raise
