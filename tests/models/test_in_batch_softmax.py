"""Retrieval with in-batch negatives learns how likely each item is, popular or not."""

import numpy as np
import pytest
from nn_cases import softmax

import cleave
from cleave import models, nn, optim
from support.jobs import ThreadJob

SHARES = 0.7 ** np.arange(12) / np.sum(0.7 ** np.arange(12))


def popularity_program(form="mean"):
    """Every query is the same, so an item's score can only say how common it is."""
    with cleave.Program(batch_scope="trainer") as program:
        ids = cleave.input("ids", [None, 1], "int64")
        item = nn.flatten(nn.lookup(cleave.table("score", 1, init=0), ids))
        losses = nn.in_batch_softmax(nn.ones_like(item), item, ids, name="each")
        loss = {"mean": nn.mean, "sum": nn.sum, "other": lambda x: nn.sqrt(nn.mean(x) + 1)}[form]
        optim.Adagrad(0.3).minimize(loss(losses))
    return program


def items(samples):
    return {"ids": np.random.default_rng(0).choice(12, (samples, 1), p=SHARES)}


@pytest.mark.parametrize("batch_size", [4, 64])
def test_the_scores_become_the_items_log_probabilities(batch_size):
    with cleave.Trainer(popularity_program()) as trainer:
        trainer.train(cleave.dataset(items(40_000), batch_size=batch_size))
        scores = trainer.read("score", ids=np.arange(12)).T

    np.testing.assert_allclose(softmax(scores)[0], SHARES, rtol=0.15)


@pytest.mark.parametrize("form", ["mean", "sum", "other"])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_training_counts_every_trainers_items_and_evaluating_none(form, mode):
    def work(cluster):
        data = cleave.dataset(items(100), batch_size=9)
        options = {"cluster": cluster, "mode": mode, "replicas": 2}
        with cleave.Trainer(popularity_program(form), **options) as trainer:
            trainer.train(data)
            assert len(trainer.evaluate(data)) == 1
            return trainer.read("each.seen", ids=np.arange(12))[:, 0]

    for seen in ThreadJob().run(work):
        np.testing.assert_array_equal(seen, np.bincount(items(100)["ids"][:, 0], minlength=12))


def test_a_gpu_trains_as_the_cpu_does(gpu):
    def train(device):
        with cleave.Trainer(popularity_program(), device=device) as trainer:
            trainer.train(cleave.dataset(items(100), batch_size=16))
            return [trainer.read(name, ids=np.arange(12)) for name in ("score", "each.seen")]

    np.testing.assert_allclose(train(gpu), train("cpu"), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("each_device")
def test_copies_of_a_samples_own_item_are_not_its_negatives():
    with cleave.Trainer(popularity_program()) as trainer:
        trainer.train([items(50)])
        losses = trainer.predict({"ids": [[3]] * 5}, ["each"])["each"]

    assert losses.tolist() == [0] * 5


def test_ids_of_another_shape_are_refused_and_add_nothing():
    with cleave.Program() as program:
        x, ids = cleave.input("x", [None, 2]), cleave.input("ids", [None, 2], "int64")
        before = program.copy()
        with pytest.raises(cleave.Error, match="one int64 for each sample"):
            nn.in_batch_softmax(x, x, ids)

    assert program == before


def test_two_tower_reports_the_accuracy_among_distinct_items():
    user = np.random.default_rng(0).integers(100, size=10_000)
    data = cleave.dataset({"ids": np.c_[user + 10, user % 10]}, batch_size=256)
    features = models.Features(categorical=2, task="regression")

    with cleave.Trainer(models.two_tower(features)) as trainer:
        trainer.train(data, epochs=3)
        assert trainer.evaluate(data)["accuracy"] > 0.99


def test_two_tower_retrieves_better_than_popularity_on_movielens(shared_data):
    """Each user's last five ratings are the test, and the items that they had are left out."""
    path = shared_data("ml-latest-small/ratings.csv")
    ratings = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1, 3), dtype=np.int64)
    ratings = ratings[np.lexsort((ratings[:, 2], ratings[:, 0]))]
    user, item = (np.unique(ratings[:, column], return_inverse=True)[1] for column in (0, 1))
    is_test = user != np.r_[user[5:], [-1] * 5]
    users, counts = np.arange(user.max() + 1), np.bincount(item, ~is_test)

    def recall(scores):
        scores = np.where(counts > 0, scores, -np.inf)
        scores[user[~is_test], item[~is_test]] = -np.inf
        best = np.argpartition(-scores, 20)[:, :20]
        return (best[user[is_test]] == item[is_test, None]).any(1).mean()

    features = models.Features(categorical=2, task="regression")
    data = cleave.dataset({"ids": np.c_[-1 - user, item][~is_test]}, batch_size=256, shuffle=True)
    with cleave.Trainer(models.two_tower(features)) as trainer:
        trainer.train(data, epochs=5)
        queries = trainer.predict({"ids": np.c_[-1 - users, users]}, ["query"])["query"]
        each_item = np.arange(len(counts))
        vectors = trainer.predict({"ids": np.c_[each_item, each_item]}, ["item"])["item"]

    assert recall(queries @ vectors.T) > 1.2 * recall(np.tile(counts, (len(users), 1)))


@pytest.mark.parametrize("negatives", [8, 64])
@pytest.mark.usefixtures("each_device")
def test_a_sampled_softmax_learns_how_often_each_item_follows(negatives):
    """Without the log Q correction, all items would come out equally likely."""
    shares = np.array([0.6, 0.25, 0.1, 0.05])
    with cleave.Program() as program:
        ids, table = cleave.input("ids", [None], "int64"), cleave.table("scores", 1, init=0)
        query = nn.ones_like(nn.cast(ids, "float32"))[:, None]
        losses = nn.sampled_softmax_cross_entropy(query, table, ids, negatives, name="each")
        cleave.optim.Adagrad(0.1).minimize(nn.mean(losses))
    batches = np.random.default_rng(0).choice(4, size=(1500, 32), p=shares)

    with cleave.Trainer(program) as trainer:
        trainer.train({"ids": batch} for batch in batches)
        powers = np.exp(trainer.read("scores", ids=range(4))[:, 0])
        seen = trainer.read("each.seen", ids=range(4))[:, 0]

    np.testing.assert_array_equal(seen, np.bincount(batches.ravel()))
    np.testing.assert_allclose(powers / powers.sum(), shares, atol=0.04)
