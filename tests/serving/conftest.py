import numpy as np
import pytest

from support.serving import Server, events, predicted, train, write_lines


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("logs") / "events.jsonl", events(640, seed=0))


@pytest.fixture(scope="session")
def run(logs, tmp_path_factory):
    """At step 20."""
    return train(tmp_path_factory.mktemp("served") / "clicks", logs, "--label", "click")


@pytest.fixture(scope="session")
def rows():
    return events(70, seed=1)


@pytest.fixture(scope="session")
def expected(run, rows):
    scores = np.float32(predicted(run, rows))
    assert len(set(scores)) == len(rows)
    return scores


@pytest.fixture(scope="module")
def server(run):
    with Server(run) as started:
        yield started
