"""Real jobs suffer random faults, and end with the bits of an undisturbed run.

To repeat one seed: pytest -m large "tests/faults/test_chaos.py::test_many_seeds[17]"
With -s, it prints how many faults of each kind there were.
"""

import collections
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

import cleave
from support import paced
from support.chaos import chaos
from support.exactness import assert_identical
from support.jobs import ThreadJob


@functools.cache
def undisturbed(trainers):
    """With one copy, one pserver and no save."""

    def work(cluster):
        with cleave.Trainer(paced.model(), cluster=cluster) as trainer:
            return paced.train(trainer)

    return ThreadJob(trainers, pservers=1).run(work)[0]


def survive(folder, seed):
    """Gives the counts of the faults."""
    with chaos(folder, seed) as job:
        endings = job.run()
        expected = undisturbed(len(job.trainers))
        assert job.sure_failovers > 0
        for state, failovers in endings:
            assert_identical(state, expected)
            assert failovers >= job.sure_failovers
        assert_identical(paced.state_of(cleave.Checkpoint(folder / "saves").read), expected)
    return job.counts + collections.Counter(
        {"failovers": failovers, "failovers that had to be": job.sure_failovers}
    )


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", [4, 8])
def test_a_job_outlives_kills_freezes_partitions_and_resizes(tmp_path, seed):
    survive(tmp_path, seed)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Those of the selected seeds, several at a time, since a run mostly waits."""
    items = [item for item in request.session.items if item.name.startswith("test_many_seeds[")]
    seeds = [item.callspec.params["seed"] for item in items]
    pool = ThreadPoolExecutor(4)
    futures = {s: pool.submit(survive, tmp_path_factory.mktemp(f"seed-{s}-"), s) for s in seeds}
    yield futures
    pool.shutdown(cancel_futures=True)
    counts = [run.result() for run in futures.values() if not (run.cancelled() or run.exception())]
    print(f"\nIn the {len(counts)} runs that passed:")
    for name, count in sorted(sum(counts, collections.Counter()).items()):
        print(f"{count:6} {name}")


@pytest.mark.large
@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(100))
def test_many_seeds(runs, seed):
    runs[seed].result()
