"""Top items, and the figures of a user's next item, against NumPy."""

import numpy as np
import pytest

import cleave
from cleave import models, optim
from support.jobs import ThreadJob


def draw(rng, queries, items, width):
    """Whole numbers, so that scores are exact and often equal."""
    sizes = rng.integers(min(items, 40) + 1, size=queries)
    had = rng.integers(items, size=sizes.sum()), sizes.cumsum() - sizes, sizes.cumsum()
    return *(np.float32(rng.integers(-5, 6, (count, width))) for count in (queries, items)), had


def best_of(queries, items, k, had):
    scores = queries @ items.T
    for row, start, end in zip(scores, *had[1:], strict=True):
        row[had[0][start:end]] = -np.inf
    scores = np.pad(scores, [(0, 0), (0, k)], constant_values=-np.inf)
    places = np.argsort(-scores, kind="stable")[:, :k]
    scores = np.take_along_axis(scores, places, 1)
    return np.where(scores > -np.inf, places, -1), scores


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 9, 3), (200, 1500, 17), (97, 513, 64), (0, 5, 2)])
def test_the_exact_search_breaks_ties_by_place_and_leaves_out_what_was_had(sizes, threads):
    queries, items, had = draw(np.random.default_rng(0), *sizes)

    top = cleave.ItemIndex(items, threads=threads).search(queries, 10, had)

    np.testing.assert_equal((top.places, top.scores), best_of(queries, items, 10, had))


def test_an_index_is_exact_with_all_its_cells_and_near_with_a_few():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(50, 16))
    queries, items = (
        np.float32(centres[rng.integers(50, size=n)] + rng.normal(0, 0.3, (n, 16)))
        for n in (100, 5000)
    )
    nothing = np.zeros(100, int)
    first = best_of(queries, items, 5, (nothing, nothing, nothing))[0]
    had = first.ravel(), np.arange(100) * 5, np.arange(100) * 5 + rng.integers(6, size=100)
    places, scores = best_of(queries, items, 10, had)

    whole, some = (cleave.ItemIndex(items, probes=n).search(queries, 10, had) for n in (1000, 8))

    np.testing.assert_array_equal(whole.places, places)
    np.testing.assert_allclose(whole.scores, scores, rtol=1e-5)
    assert (some.places[:, :, None] == places[:, None]).any(2).mean() > 0.9


@pytest.mark.parametrize("probes", [None, 2])
def test_a_wrong_search_is_explained(probes):
    index = cleave.ItemIndex(np.ones((4, 3)), probes=probes)
    for queries, k, complaint in [
        (np.ones(3), 1, "a matrix"),
        (np.ones((1, 2)), 1, "2"),
        (np.ones((1, 3)), 0, "k "),
    ]:
        with pytest.raises(cleave.Error, match=complaint):
            index.search(queries, k)


def walks(users=200, items=60):
    """Each user mostly goes on to the next item."""
    rng = np.random.default_rng(0)
    lists = [
        (rng.integers(items) + rng.choice([1, 1, 1, 7], size).cumsum()) % items
        for size in rng.integers(1, 14, users)
    ]
    return cleave.Histories.read(
        {"user": np.repeat(np.arange(users), list(map(len, lists))), "item": np.concatenate(lists)}
    )


def test_recall_and_ndcg_are_those_of_each_user_alone_on_any_number_of_trainers():
    log = walks()
    program = models.sasrec(dim=16, hidden=[16], history=8, dropout=0, optimizer=optim.SGD(0.2))

    def train(cluster, batch_size=8):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            trainer.train(log.without_last(1).dataset(program, batch_size=batch_size), epochs=4)
            # One user to a row, whose last place is then the query.
            rows = [
                np.r_[[0] * 8, log.item_ids[log.events[a : b - 1]][-7:]][-8:]
                for a, b in zip(log.starts, log.ends, strict=True)
            ]
            queries = trainer.predict({"history": rows}, "query")["query"]
            items = trainer.predict({"ids": log.item_ids[:, None]}, "item")["item"]
            return cleave.evaluate_next_item(trainer, log, k=5), queries, items

    alone = train(cleave.Cluster(), 16)
    (figures, queries, items), (others, *_) = ThreadJob().run(train)

    places, _ = best_of(queries, items, 5, (log.events, log.starts, log.ends - 1))
    hits = (places == log.events[log.ends - 1, None])[log.ends - log.starts > 1]
    expected = {
        "recall_at_5": hits.sum(1).mean(),
        "ndcg_at_5": (hits / np.log2(np.arange(2, 7))).sum(1).mean(),
    }
    assert figures == others == pytest.approx(expected)
    assert figures["recall_at_5"] > 0.5
    np.testing.assert_allclose(queries, alone[1], atol=2e-3)
