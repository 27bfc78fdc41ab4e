"""Metrics of rankings are those of all samples, however batches and trainers divide them."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score, top_k_accuracy_score

import cleave
from cleave import nn, optim


@pytest.mark.parametrize("trainers", [1, 3])
@pytest.mark.usefixtures("each_device")
def test_they_are_scikit_learns(trainers):
    with cleave.Program() as program:
        scores, label = cleave.input("scores", [None, 6]), cleave.input("label", [None])
        users, best = (cleave.input(name, [None], "int64") for name in ("users", "best"))
        nn.group_auc(scores[:, 0], label, users, name="group_auc")
        nn.normalized_entropy(scores[:, 0], label, name="entropy")
        nn.recall_at(scores, best, 3, name="recall")
        nn.ndcg_at(scores, best, 3, name="ndcg")
        optim.SGD(1).minimize(nn.mean(scores * cleave.parameter("w", [1]), name="_loss"))
    random = np.random.default_rng(0)
    scores = random.normal(size=(500, 6)).astype(np.float32)
    scores[:, 0] = scores[:, 0].round(1)  # for ties
    label = (random.normal(size=500) < scores[:, 0]).astype(np.float32)
    users, best = random.integers(90, size=500) << 40, random.integers(6, size=500)
    whole = {"scores": scores, "label": label, "users": users, "best": best}
    feeds = [{name: x[at : at + 64] for name, x in whole.items()} for at in range(0, 500, 64)]

    with cleave.Trainer(program, replicas=trainers) as trainer:
        metrics = trainer.evaluate(feeds)

    groups = [users == user for user in set(users) if len(set(label[users == user])) == 2]
    aucs = [roc_auc_score(label[own], scores[own, 0]) for own in groups]
    expected = {
        "group_auc": np.average(aucs, weights=[own.sum() for own in groups]),
        "entropy": log_loss(label, 1 / (1 + np.exp(-scores[:, 0])))
        / log_loss(label, np.full(500, label.mean())),
        "recall": top_k_accuracy_score(best, scores, k=3),
        "ndcg": ndcg_score(np.eye(6)[best], scores, k=3),
    }
    assert 10 < len(groups) < len(set(users))
    assert metrics == pytest.approx(expected, abs=1e-5)
