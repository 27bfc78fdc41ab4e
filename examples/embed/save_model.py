"""Writes what embed.cc reads into a folder: click logs, their schema, and an untrained program."""

import sys
from pathlib import Path

import cleave
from cleave import models

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
cleave.write_click_logs(folder / "train.tsv", rows=5000, seed=0)
cleave.write_click_logs(folder / "test.tsv", rows=1000, seed=1)
schema = cleave.Schema.infer(folder / "train.tsv", format="criteo")
(folder / "schema.json").write_text(schema.to_json())
models.deepfm(models.Features.of(schema)).save(folder / "model.cleave")
