"""Predicting leaves no trace, and metrics cover all trainers' samples."""

import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import cleave
from cleave import nn, optim
from support.jobs import ThreadJob


def test_eval_1_predicting_changes_nothing(tmp_path):
    with cleave.Program(seed=1) as program:
        rows = nn.lookup(cleave.table("emb", 4), cleave.input("ids", [None], "int64"))
        optim.Adam(0.1).minimize(nn.mean(nn.square(nn.linear(rows, 1, name="out") - 1)))

    def state_after_training(folder, predicts):
        def train(cluster):
            feed = {"ids": np.arange(cluster.rank, 100, 2)}
            with cleave.Trainer(program, cluster=cluster) as trainer:
                trainer.train([feed] * 3)
                if predicts and trainer.rank == 1:
                    new = {"ids": np.arange(50, 1050)}
                    first, second = (trainer.predict(new, ["out"])["out"] for _ in range(2))
                    assert len(np.unique(first)) == 51  # the 950 unseen ids all read as zeros
                    np.testing.assert_array_equal(first, second)
                    assert (trainer.row_count("emb"), trainer.steps) == (100, 3)
                trainer.train([feed] * 3)
                trainer.save(folder)

        ThreadJob().run(train)
        saved = cleave.Checkpoint(folder)
        tables = {name for name in saved.names if name.startswith("emb")} - {"emb.step"}
        return {"ids": saved.ids("emb"), "step": saved.step} | {
            name: saved.read(name, np.arange(100) if name in tables else None)
            for name in saved.names
        }

    state = state_after_training(tmp_path / "with", predicts=True)
    np.testing.assert_equal(state, state_after_training(tmp_path / "without", predicts=False))
    assert state["ids"].tolist() == list(range(100))


def evaluate(shares):
    """The metrics that each trainer gets, given each one's scores and labels."""
    with cleave.Program() as program:
        logit = cleave.input("logit", [None, 1]) + cleave.parameter("bias", [1], init=0)
        label = cleave.input("label", [None, 1])
        nn.auc(logit, label, name="auc")
        optim.SGD(1).minimize(nn.mean(nn.sigmoid_cross_entropy(logit, label), name="loss"))

    def work(cluster):
        scores, labels = (np.reshape(each, (-1, 1)) for each in shares[cluster.rank])
        arrays = {"logit": np.log(scores / (1 - scores)), "label": labels}
        with cleave.Trainer(program, cluster=cluster) as trainer:
            return trainer.evaluate(list(cleave.dataset(arrays, batch_size=64)))

    return ThreadJob(trainers=len(shares)).run(work)


def test_eval_2_the_auc_comes_from_merged_counts():
    metrics = evaluate([([0.1, 0.2], [0, 1]), ([0.8, 0.9], [0, 1])])
    assert [each["auc"] for each in metrics] == [0.75, 0.75]


@pytest.mark.parametrize("second_class", [0, 1])
def test_eval_3_trainers_with_one_class_or_no_sample(second_class):
    random = np.random.default_rng(0)
    scores = [random.beta(3, 2, 150), random.beta(2, 4, 700), []]
    labels = [[1] * 150, [second_class] * 700, []]
    all_labels, all_scores = np.concatenate(labels), np.concatenate(scores)
    auc = roc_auc_score(all_labels, all_scores) if second_class == 0 else math.nan

    (alone,) = evaluate([(all_scores, all_labels)])
    for metrics in evaluate(list(zip(scores, labels, strict=True))):
        assert metrics == pytest.approx(alone, rel=1e-5, nan_ok=True)
        assert metrics["auc"] == pytest.approx(auc, abs=1e-3, nan_ok=True)
        assert metrics["loss"] == pytest.approx(
            log_loss(all_labels, all_scores, labels=[0, 1]), 1e-5
        )
