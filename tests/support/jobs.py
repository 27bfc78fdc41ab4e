"""Jobs on loopback: as threads of the test, or as processes that it can signal."""

import contextlib
import inspect
import os
import pickle
import queue
import socket
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import cleave

TESTS = Path(__file__).resolve().parents[1]


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def in_thread(function, *arguments, **keywords):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


class ThreadJob:
    """Starts the pservers. `settings` are fields of Cluster, and `serving` arguments of serve."""

    def __init__(self, trainers=2, pservers=2, serving=None, **settings):
        self.trainers = trainers
        self.settings = {"timeout_seconds": 60} | settings
        self.pservers, self.addresses = [], []
        for _ in range(pservers):
            told = queue.Queue()
            cluster = cleave.Cluster(**self.settings)
            self.pservers.append(
                in_thread(cleave.serve, on_listening=told.put, cluster=cluster, **(serving or {}))
            )
            self.addresses.append(told.get(timeout=30))

    def cluster(self, rank, **changes):
        place = {"pservers": self.addresses, "trainers": self.trainers, "rank": rank}
        return cleave.Cluster(**place | self.settings | changes)

    def start(self, work, rank, **changes):
        """The future of work(cluster), after which that trainer leaves the job."""

        def run(cluster):
            try:
                return work(cluster)
            finally:
                cleave.disconnect(cluster)

        return in_thread(run, self.cluster(rank, **changes))

    def run(self, work):
        """What work(cluster) returns on each trainer, once the pservers have ended well."""
        trainers = [self.start(work, rank) for rank in range(self.trainers)]
        results = [trainer.result(100) for trainer in trainers]
        self.wait()
        return results

    def wait(self):
        for pserver in self.pservers:
            pserver.result(30)

    def errors(self, futures=()):
        """The message of the cleave.Error that each of these, and then each pserver, ends with."""
        errors = [future.exception(60) for future in [*futures, *self.pservers]]
        assert all(isinstance(error, cleave.Error) for error in errors), errors
        return [str(error) for error in errors]


class Process:
    def __init__(self, arguments, environment, stem, prefix=()):
        self._stem = stem
        with self._log("out").open("w") as stdout, self._log("err").open("w") as stderr:
            self.popen = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=environment,
            )

    def _log(self, suffix):
        return self._stem.with_suffix(f".{suffix}")

    @property
    def stdout(self):
        return self._log("out").read_text()

    @property
    def stderr(self):
        return self._log("err").read_text()

    def signal(self, number):
        self.popen.send_signal(number)

    def succeeds(self, seconds=60):
        """Waits for exit status 0, and gives what a trainer's function returned."""
        assert self.popen.wait(seconds) == 0, self.stderr
        result = self._log("result")
        return pickle.loads(result.read_bytes()) if result.exists() else None

    def fails(self, seconds=60):
        """Waits for exit status 1, which no abort gives, and returns stderr."""
        assert self.popen.wait(seconds) == 1, self.stderr
        return self.stderr


_CALL = """
import pathlib, pickle, runpy, sys
path, name, arguments = pickle.loads(pathlib.Path(sys.argv[1] + ".call").read_bytes())
result = runpy.run_path(path)[name](*arguments)
pathlib.Path(sys.argv[1] + ".result").write_bytes(pickle.dumps(result))
"""


class ProcessJob:
    """Starts nothing by itself, and kills what is left at the end of its `with` block."""

    def __init__(self, folder, trainers=2, pservers=2, **variables):
        self._folder = folder
        self._processes = []
        self.addresses = free_addresses(pservers)
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")])),
            "CLEAVE_PSERVERS": ",".join(self.addresses),
            "CLEAVE_TRAINERS": str(trainers),
            "CLEAVE_TIMEOUT_SECONDS": "60",
        }
        self.environment |= {name: str(value) for name, value in variables.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.popen.kill()
            process.popen.wait()

    def _next_stem(self):
        return self._folder / f"process_{id(self)}_{len(self._processes)}"

    def _start(self, arguments, **variables):
        self._processes.append(Process(arguments, self.environment | variables, self._next_stem()))
        return self._processes[-1]

    def pserver(self, index, *flags, listen=None):
        address = listen or self.addresses[index]
        return self._start(["-m", "cleave", "pserver", "--listen", address, *flags])

    def all_pservers(self):
        return [self.pserver(index) for index in range(len(self.addresses))]

    def trainer(self, rank, function, *arguments):
        """Calls a top-level function of a test file in a new interpreter."""
        stem = self._next_stem()
        call = (inspect.getfile(function), function.__name__, arguments)
        stem.with_suffix(".call").write_bytes(pickle.dumps(call))
        return self._start(["-c", _CALL, stem], CLEAVE_RANK=str(rank))
