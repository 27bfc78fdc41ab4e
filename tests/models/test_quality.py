"""With their defaults, the click models learn real click logs."""

import pytest

import cleave
from cleave import models


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_deepfm_reaches_an_auc_of_three_quarters_on_criteo(mode, shared_data):
    train, test = shared_data("criteo/train.tsv.gz"), shared_data("criteo/test.tsv.gz")
    schema = cleave.Schema.infer(train, format="criteo")

    with cleave.Trainer(models.deepfm(), mode=mode, replicas=2, pservers=2) as trainer:
        trainer.train(schema.dataset(train, batch_size=256, shuffle=True))
        metrics = trainer.evaluate(schema.dataset(test))

    assert metrics["auc"] >= 0.75
