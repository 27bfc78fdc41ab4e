"""What the checkpoint tests share."""

import json

import numpy as np
import safetensors.numpy
import xxhash

import cleave
from cleave import nn, optim
from support.clicks import IDS, SLICED, batches, click_model, state_of


def adam_model(**changes):
    """It has slots, counters and a decaying rate, so that a checkpoint can lose none unnoticed."""
    return click_model(optim.Adam(0.05, eps=1e-3, schedule=optim.exponential(0.5, 10)), **changes)


def state(trainer, program):
    """Every value, and how many rows there are: a missing row would read as a fresh one."""
    return state_of(program, trainer.read) | {"rows": np.array(trainer.row_count("emb"))}


def train_and_save(program, folder, steps=5, pservers=2):
    """Returns the state that was saved."""
    with cleave.Trainer(program, pservers=pservers, **SLICED) as trainer:
        trainer.train(batches(0, steps))
        trainer.save(folder)
        return state(trainer, program)


def saved_state(folder):
    checkpoint = cleave.Checkpoint(folder)
    assert set(checkpoint.ids("emb")) <= set(IDS)
    return state(checkpoint, checkpoint.program)


def saves_in(folder):
    """The committed saves, oldest first. Nothing else may be left in the folder."""
    names = json.loads((folder / "manifest.json").read_text())["saves"]
    assert {entry.name for entry in folder.iterdir()} == {"manifest.json", *names}
    return [folder / name for name in names]


def values_by_safetensors(save):
    """Reads a save without Cleave: every value, and the increasing ids of each table's rows."""
    tables = {"emb", "emb.exp_avg", "emb.exp_avg_sq"}
    pieces, ids = {}, []
    for shard in json.loads((save / "manifest.json").read_text())["shards"]:
        tensors = safetensors.numpy.load_file(save / shard["file"])
        assert tensors.keys() == {entry["name"] for entry in shard["tensors"]}
        ids.append(tensors["emb:ids"])
        for entry in shard["tensors"]:
            value, name = tensors[entry["name"]], entry["variable"]
            assert xxhash.xxh3_64_hexdigest(value.tobytes()) == entry["xxh3"]
            if entry["part"] == "values":
                place = shard["pserver"] if name in tables else entry["first_row"]
                pieces.setdefault(name, {})[place] = value
    ids = np.concatenate(ids)
    values = {}
    for name, by_place in pieces.items():
        parts = [by_place[place] for place in sorted(by_place)]
        whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
        values[name] = whole[np.argsort(ids)] if name in tables else whole
    return values, dict.fromkeys(tables, np.sort(ids))


def counting_model(**table_options):
    """Row i of `uses` counts the times that sample i was trained on."""
    with cleave.Program() as program:
        sample = cleave.input("sample", [None], "int64")
        uses = cleave.table("uses", **{"dim": 1, "init": 0.0} | table_options)
        optim.SGD(1.0).minimize(nn.sum(nn.lookup(uses, sample) * -1.0, name="loss"))
    return program


def numbered_samples(count, batch_size=4):
    return cleave.dataset({"sample": np.arange(count)}, batch_size=batch_size, shuffle=True)


def uses_in(reader, count):
    """From a trainer or a checkpoint."""
    return reader.read("uses", ids=np.arange(count))[:, 0]
