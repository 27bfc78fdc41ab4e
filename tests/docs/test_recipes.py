"""Follows the recipes as they are written, on ratings whose pattern is known."""

import json
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from pages import blocks

import cleave

PAGE = "docs/recipes.md"
USERS, FILMS, EACH = 400, 120, 25


@pytest.fixture(autouse=True)
def ratings(tmp_path):
    """Each user watches the films in their order, from some film on. A film has its own merit."""
    rng = np.random.default_rng(0)
    films = (rng.integers(FILMS, size=(USERS, 1)) + np.arange(EACH)).ravel() % FILMS
    stars = rng.uniform(2, 5, FILMS)[films] + rng.normal(0, 0.5, len(films))
    frame = pd.DataFrame(
        {
            "userId": np.repeat(np.arange(USERS), EACH) + 1,
            "movieId": films + 1,
            "rating": stars.round().clip(1, 5),
            "timestamp": 10**9 + np.tile(np.arange(EACH), USERS) * 86_400,
        }
    )
    frame.sample(frac=1, random_state=1).to_csv(tmp_path / "ratings.csv", index=False)
    return frame


def test_the_ranker_learns_both_labels(shell, tmp_path):
    (script,) = blocks(PAGE, "python")
    (tmp_path / "labels.py").write_text(script)
    shell(blocks(PAGE, "sh")[0])

    figures = json.loads((tmp_path / "figures.json").read_text())
    assert min(figures["auc_liked"], figures["group_auc_liked"], figures["auc_loved"]) > 0.7
    later = pd.read_csv(tmp_path / "later.csv")
    scores = pd.read_csv(tmp_path / "scores.tsv", sep="\t", header=None)
    assert scores[1].tolist() == later.movieId.tolist()
    assert scores[2].mean() == pytest.approx(later.liked.mean(), abs=0.05)
    assert scores[3][later.liked].mean() == pytest.approx(later.loved.dropna().mean(), abs=0.05)
    assert (tmp_path / "ranker/calibration.png").exists()


def test_the_retriever_finds_the_next_film(shell, tmp_path, ratings):
    shell(blocks(PAGE, "sh")[1])

    films = pd.read_csv(tmp_path / "films.tsv", sep="\t", header=None, index_col=0)
    following = ratings.groupby("userId").movieId.last() % FILMS + 1
    assert (films[1] == following[films.index]).mean() > 0.9

    items = pd.read_parquet(tmp_path / "retriever/items.parquet").set_index("name").id
    history = np.zeros((1, 50), np.int64)
    history[0, -3:] = items[["7", "8", "9"]]
    (query,) = onnxruntime.InferenceSession(tmp_path / "query.onnx").run(None, {"history": history})
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "item.onnx").run(
        None, {"ids": items.to_numpy()[:, None]}
    )
    assert items.index[(vectors @ query[0]).argmax()] == "10"


def test_retrieval_from_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (script,) = blocks("docs/retrieval.md", "python")
    names = {"cleave": cleave}
    exec(script, names)
    assert float(re.search(r"'recall_at_10': ([\d.]+)", capsys.readouterr().out)[1]) > 0.9
    assert names["top"].places[:, 0].tolist() == list(range(5))
