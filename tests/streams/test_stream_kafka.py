"""Training on a Kafka topic, which librdkafka's mock cluster serves."""

import json

import pytest
from numpy.testing import assert_array_equal

import cleave
from support.broker import Broker
from support.command import wait_until
from support.jobs import free_addresses
from support.streams import (
    as_json,
    assert_each_once,
    counting_model,
    following,
    numbered,
    saved_marks,
)


@pytest.mark.parametrize("compression", [pytest.param("none", marks=pytest.mark.large), "zstd"])
def test_offsets_are_saved_and_a_restart_goes_on_from_them(tmp_path, compression):
    with Broker(partitions=3, brokers=2, compression=compression) as broker:
        broker.send(as_json(range(3000)))
        data = numbered(broker.url, batch_size=70)
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
            trainer.train(data, max_steps=10)
        assert sum(mark["offset"] for mark in saved_marks(tmp_path).values()) == 700
        with following(data, tmp_path) as saves:
            saves(3000)
            broker.send(as_json([3000]))
            saves(3001)
    assert_each_once(tmp_path, range(3001))
    offsets = {partition: mark["offset"] for partition, mark in saved_marks(tmp_path).items()}
    assert offsets == {"0": 1001, "1": 1000, "2": 1000}


def test_messages_give_the_batches_that_the_same_lines_give_in_a_file(tmp_path):
    path = tmp_path / "a.tsv"
    cleave.write_click_logs(path, rows=1000, seed=0)
    with Broker() as broker:
        broker.send(path.read_text().splitlines(keepends=True))
        schema = cleave.Schema.infer(broker.url)
        assert schema.to_json() == cleave.Schema.infer(path).to_json()
        expected = list(schema.dataset(path, batch_size=250))
        for own, feed in zip(expected, schema.dataset(broker.url, batch_size=250), strict=False):
            for name, value in own.items():
                assert_array_equal(feed[name], value)


def test_a_header_is_passed_over_and_names_the_columns_after_a_restart(tmp_path):
    with Broker() as broker:
        broker.send(["kind,n", "view,0", "view,1"])
        for samples in (2, 3):
            with following(numbered(broker.url), tmp_path) as saves:
                saves(samples)
            broker.send([f"buy,{samples}"])
    assert_each_once(tmp_path, range(3))


def test_a_bad_message_is_named_by_its_offset_and_can_be_skipped(tmp_path):
    with Broker() as broker:
        broker.send([*as_json([0]), None, "", json.dumps({"n": 1}, indent=2)])
        plain, skipping = numbered(broker.url), numbered(broker.url, skip_bad_lines=True)
        with following(plain, tmp_path) as saves:
            saves(2)
        # The next start has nothing else to tell the layout by.
        broker.send([b"\xff\x00", "no json", *as_json([2]), '{"n": ', *as_json([3])])
        with (
            pytest.raises(cleave.Error, match=r"clicks, partition 0, offset 4: .*--skip-bad-lines"),
            following(plain, tmp_path) as saves,
        ):
            saves(4)
        with following(skipping, tmp_path) as saves:
            saves(4)
    assert skipping.skipped == 3
    assert_each_once(tmp_path, range(4))


@pytest.mark.large
def test_training_outlasts_a_broker_that_is_away(tmp_path, capfd):
    with Broker() as broker:
        broker.send(as_json(range(5)))
        with following(numbered(broker.url), tmp_path) as saves:
            saves(5)
            broker.set_reachable(False)
            wait_until(lambda: "has been out of reach" in capfd.readouterr().err, 30)
            broker.set_reachable(True)
            broker.send(as_json(range(5, 10)))
            saves(10)
    assert_each_once(tmp_path, range(10))


def test_messages_that_the_broker_has_deleted_are_reported(tmp_path, capfd):
    with Broker() as broker:
        broker.send(as_json(range(5)))
        data = numbered(broker.url, batch_size=1)
        with following(data, tmp_path) as saves:
            saves(5)
        broker.send(json.dumps({"n": n, "kind": "x" * 500_000}) for n in range(5, 25))
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
            trainer.train(data, max_steps=6)
    oldest = int(cleave.Checkpoint(tmp_path).ids("count").max())
    assert oldest > 5
    assert f"has deleted offsets 5 to {oldest - 1}, which were not" in capfd.readouterr().err


def test_offsets_are_not_applied_to_another_cluster(tmp_path):
    with Broker() as first, Broker() as second:
        first.send(as_json(range(5)))
        second.send(as_json(range(10)))
        with following(numbered(first.url), tmp_path) as saves:
            saves(5)
        with (
            pytest.raises(cleave.Error, match="is on another Kafka cluster"),
            following(numbered(second.url), tmp_path) as saves,
        ):
            saves(10)


def test_wrong_addresses_and_settings_are_named(tmp_path, monkeypatch):
    with Broker() as broker:
        address = broker.url.removesuffix("/clicks")
        for url in (address, f"{address}/", f"{address}/a/b", "kafka:///clicks"):
            with pytest.raises(cleave.Error, match="expected kafka://HOST:PORT/TOPIC"):
                numbered(url)
        with pytest.raises(cleave.Error, match="together with other data"):
            numbered([broker.url, tmp_path])
        broker.deny_the_topic()
        with pytest.raises(cleave.Error, match=r"cannot read kafka://.*Unknown topic"):
            numbered(broker.url)
        settings = tmp_path / "kafka.properties"
        monkeypatch.setenv("CLEAVE_KAFKA_CONFIG", str(settings))
        for line in ("security.protocl=ssl", "sasl.password: c2VjcmV0==", "security.protocol=c2Vj"):
            settings.write_text(f"# ours\nclient.id = me\n{line}\n")
            with pytest.raises(cleave.Error) as raised:
                numbered(broker.url)
            assert str(raised.value) == (
                f"{settings}, line 3 (CLEAVE_KAFKA_CONFIG): "
                "librdkafka does not take this name or value"
            )


@pytest.mark.large
def test_a_broker_that_never_answers_is_an_error():
    with pytest.raises(cleave.Error, match=r"no broker has answered in 10 s .*refused"):
        numbered(f"kafka://{free_addresses(1)[0]}/clicks")


@pytest.mark.parametrize("stray", ["csv", "json"])
def test_a_stray_first_message_does_not_decide_how_the_others_are_read(stray):
    with Broker() as first, Broker() as broker:
        objects = [json.dumps({"click": n % 2, "user": f"u{n % 9}"}) for n in range(1000)]
        lines = [f"{n % 2},u{n}" for n in range(4)]
        first.send(objects)
        schema = cleave.Schema.infer(first.url, label="click")
        broker.send(lines[:1] + objects[1:4] if stray == "csv" else objects[:1] + lines[1:])
        batches, labels = iter(schema.dataset(broker.url)), []
        while len(labels) < 4:
            labels += next(batches)["label"].ravel().tolist()
        batches.close()
    assert labels == [0, 1, 0, 1]
