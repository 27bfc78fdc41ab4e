"""Training on a log of events, and `cleave recommend`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import cleave
from support.command import cleave_command

LOG = ["--data", "log.csv", "--user", "who", "--item", "film", "--time", "at", "--dim", 16]


@pytest.fixture
def lists(cli):
    """Each user's films, of which most follow the one before. The log has them in no order."""
    rng = np.random.default_rng(0)
    walks = [
        (rng.integers(80) + rng.choice([1, 1, 1, 5], size).cumsum()) % 80
        for size in rng.integers(3, 12, 600)
    ]
    lists = {f"u{i}": [f"Amélie\t{n}" for n in walk] for i, walk in enumerate(walks)}
    events = [(user, film, at) for user, films in lists.items() for at, film in enumerate(films)]
    pd.DataFrame(events, columns=["who", "film", "at"]).sample(frac=1, random_state=0).to_csv(
        "log.csv", index=False
    )
    return lists


def recommended(cli, *options):
    found = cli("recommend", "run", "--json", *options).json["recommendations"]
    return {each["user"]: each["items"] for each in found}


def onnx_output(cli, name, feed):
    cli("export", "run", f"{name}.onnx", "--fetch", name)
    return onnxruntime.InferenceSession(f"{name}.onnx").run(None, feed)[0]


@pytest.mark.parametrize("model", ["sasrec", "bst", "hstu", "two_tower"])
def test_the_figures_of_training_are_those_of_the_recommendations(cli, lists, model):
    options = ["--model", model, "--epochs", 12, "--patience", 3, "--batch-size", 4, "--out", "run"]
    result = cleave_command(
        "train", *LOG, *options, "--trainers", 2, "--pservers", 2, "--json"
    ).json
    earlier = [(user, film) for user, films in lists.items() for film in films[:-1]]
    pd.DataFrame(earlier, columns=["who", "film"]).to_csv("earlier.csv", index=False)

    found = recommended(cli, "--data", "earlier.csv")

    hits = np.array([np.array(found[user]) == films[-1] for user, films in lists.items()])
    expected = {
        "recall_at_10": hits.sum(1).mean(),
        "ndcg_at_10": (hits / np.log2(np.arange(2, 12))).sum(1).mean(),
    }
    assert {name: result[f"test_{name}"] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert expected["recall_at_10"] > 0.6
    evaluated = cli("evaluate", "run", "--data", "log.csv", "--json").json
    assert {name: evaluated[name] for name in expected} == pytest.approx(expected, abs=2e-3)


def test_users_get_new_items_under_their_names_as_the_exported_towers_rank_them(cli, lists):
    cli("train", *LOG, "--epochs", 2, "--out", "run")
    films = sorted({film for each in lists.values() for film in each})
    rows = [
        np.r_[[0] * 50, cleave.hash(had, "item")][-50:] for had in (lists["u7"], [], lists["u3"])
    ]
    queries = onnx_output(cli, "query", {"history": np.array(rows)})
    scores = queries @ onnx_output(cli, "item", {"ids": cleave.hash(films, "item")[:, None]}).T
    ranked = {
        user: [films[i] for i in np.argsort(-own)]
        for user, own in zip(["u7", "new", "u3"], scores, strict=True)
    }
    expected = {
        user: [film for film in own if film not in lists.get(user, [])]
        for user, own in ranked.items()
    }

    for text in ("u7\nnew\nu3\n", "who\nu7\nnew\nu3\nu7\n", "age,user_id\n1,u7\n2,new\n3,u3\n"):
        Path("users.csv").write_text(text)
        assert recommended(cli, "--data", "users.csv", "--top", 100) == expected
    assert recommended(cli, "--data", "users.csv", "--top", 100, "--repeats") == ranked
    assert recommended(cli, "--data", "users.csv", "--top", 100, "--index") == expected
    assert recommended(cli)["u3"] == expected["u3"][:10]
    printed = cli("recommend", "run", "--data", "users.csv", "--top", 2)
    assert printed.stdout.splitlines()[0] == 'u7\t"{}"\t"{}"'.format(*expected["u7"])
    assert "does not know, who get what suits anyone: 1" in printed.stderr
    assert "cleave recommend" in cli("predict", "run", "--data", "users.csv", status=2).stderr


def test_no_held_out_event_is_trained_on(cli):
    Path("log.txt").write_text("u1 a b c d\nu2 b a e\nu3 f\nu4 g h\n")
    for options, trained in [([], "abcfg"), (["--patience", 1], "abfg")]:
        cli("train", "--data", "log.txt", "--model", "sasrec", "--out", trained, *options)
        ids = cleave.Checkpoint(f"{trained}/checkpoint").ids("emb")
        assert set(ids) == set(cleave.hash(list(trained), "item"))


def test_what_an_earlier_run_has_learnt_is_not_held_out(cli, lists):
    cli("train", *LOG, "--out", "run")
    refused = cli("train", "--data", "log.csv", "--init-from", "run", "--patience", 1, status=1)
    assert "nothing to watch" in refused.stderr


def test_a_name_with_a_bar_is_one_item_or_a_list_as_the_user_says(cli):
    events = [f"u{n % 5},shirt{n % 7}|M,2024-01-{n + 1:02}\n" for n in range(20)]
    Path("log.csv").write_text("user,item,seen\n" + "".join(events[::-1] * 2) + ",,\n")
    call = ["train", "--data", "log.csv", "--model", "sasrec"]

    assert "--categorical or --lists" in cli(*call, status=1).stderr
    assert "40 events of 5 users and 8 items" in cli(*call, "--lists", "item").stderr
    assert "20 events of" in cli(*call, "--categorical", "item", "--out", "run").stderr
    assert sorted(recommended(cli, "--data", "log.csv")["u0"]) == [f"shirt{n}|M" for n in (2, 4, 6)]
    log = cleave.Histories.read("log.csv", lists=False).of_users([4])
    had = log.items.take(log.events[log.starts[0] : log.ends[0]]).to_pylist()
    assert had == [f"shirt{n}|M" for n in (0, 5, 3, 1)]


def test_a_date_beside_a_time_of_day_is_not_taken_for_the_order(cli):
    Path("log.csv").write_text(
        "user,item,date,time\nu,a,2020-01-02,01:00:00\nu,b,2020-01-01,05:00:00\n"
    )
    refused = cli("train", "--data", "log.csv", "--model", "sasrec", status=1)
    assert "has a date and a time" in refused.stderr


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("movieId,userId", ["--model", "mf"]),
        ("film,who", ["--model", "mf", "--user", "who"]),
        ("film,who", ["--model", "two_tower", "--item", "film", "--ignore", "rating"]),
    ],
)
def test_the_user_and_the_item_are_found_wherever_they_stand(cli, header, options):
    rows = [f"m{n % 11},u{n % 7},{n % 5}.5\n" for n in range(40)]
    Path("pairs.csv").write_text(f"{header},rating\n" + "".join(rows))
    cli("train", "--data", "pairs.csv", *options, "--out", "run")
    found = recommended(cli)
    assert sorted(found) == [f"u{n}" for n in range(7)]
    assert {item[0] for items in found.values() for item in items} == {"m"}


def test_a_log_resumes_and_starts_from_another_run(cli, lists):
    call = ["train", *LOG, "--json"]
    whole = cli(*call, "--epochs", 3).json
    cli(*call, "--max-steps", 4, "--epochs", 3, "--out", "run")
    resumed = cli(*call, "--epochs", 3, "--out", "run").json
    assert (resumed["resumed_at_step"], resumed["test_ndcg_at_10"]) == (4, whole["test_ndcg_at_10"])
    further = cli("train", "--data", "log.csv", "--init-from", "run", "--epochs", 3, "--json").json
    assert further["test_ndcg_at_10"] > whole["test_ndcg_at_10"]


@pytest.mark.parametrize("model", ["mf", "two_tower"])
def test_a_model_of_columns_recommends_what_it_would_predict_highest(cli, model):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"userId": rng.integers(20, size=300), "movieId": rng.integers(40, size=300)}
    )
    frame.assign(rating=frame.movieId % 4 + frame.userId % 2).to_csv("ratings.csv", index=False)
    cli("train", "--data", "ratings.csv", "--model", model, "--epochs", 5, "--out", "run")
    unseen = sorted(set(frame.movieId) - set(frame.movieId[frame.userId == 3]))
    pd.DataFrame({"userId": 3, "movieId": unseen}).to_csv("pairs.csv", index=False)
    scores = cli("predict", "run", "--data", "pairs.csv", "--json").json["predictions"]
    Path("users.csv").write_text("userId\n3\n")

    expected = [str(unseen[i]) for i in np.argsort(scores)[::-1][:5]]
    assert recommended(cli, "--data", "users.csv", "--top", 5) == {"3": expected}
    assert recommended(cli, "--top", 5)["3"] == expected


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--model", "deepfm"], "does not learn from a log of events"),
        (["--test-fraction", 0.2], "--test-fraction is not for a log of events"),
        (["--label", "at"], "--label is not for a log of events"),
    ],
)
def test_what_does_not_suit_a_log_is_refused(cli, lists, options, complaint):
    assert complaint in cli("train", *LOG, *options, status=2).stderr


def test_a_ranker_has_nothing_to_recommend(cli, clicks):
    cli("train", "--data", clicks.test, "--out", "run")
    assert "does not list its items" in cli("recommend", "run", status=1).stderr
