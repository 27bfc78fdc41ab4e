"""Roles come from a column's values and how they bear on the label, and its name is only a hint."""

import datetime

import numpy as np
import pandas as pd
import pytest

import cleave
from cleave import models
from support.feeds import inferred, joined

ROWS = 20_000


def roles(name, values, rates, random):
    data = {
        name: values,
        "site": random.choice(["a", "b"], ROWS),
        "click": (random.random(ROWS) < rates) * 1,
    }
    schema = cleave.Schema.infer(data)
    return {"ids": name in schema.categorical, "amounts": name in schema.numeric}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rates", [(0.05, 0.6), (0.01, 0.06)], ids=["common", "rare"])
@pytest.mark.parametrize(
    "make_ids",
    [
        lambda random: np.arange(300),
        lambda random: random.choice(900_000, 300, replace=False),
        lambda random: 1_400_000_000 + random.choice(10**8, 300, replace=False),
    ],
    ids=["from 0", "sparse", "like times"],
)
def test_integers_with_effects_of_their_own_are_ids(make_ids, rates, seed):
    random = np.random.default_rng(seed)
    who = random.integers(300, size=ROWS)
    found = roles("f", make_ids(random)[who], random.choice(rates, 300)[who], random)
    assert found == {"ids": True, "amounts": False}


@pytest.mark.parametrize("seed", range(3))
def test_ids_in_the_order_of_their_frequency_are_ids_too(seed):
    random = np.random.default_rng(seed)
    who = random.zipf(1.3, ROWS) % 5000
    assert roles("f", who, random.choice([0.05, 0.4], 5000)[who], random)["ids"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("curve", [lambda x: x, lambda x: (2 * x - 1) ** 2], ids=["rising", "bent"])
def test_integers_along_which_the_label_changes_smoothly_are_amounts(curve, seed):
    random = np.random.default_rng(seed)
    values = random.integers(18, 90, ROWS)
    assert roles("f", values, 0.1 + 0.5 * curve((values - 18) / 72), random) == {
        "ids": False,
        "amounts": True,
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [("f", (True, True)), ("itemIdx", (True, False)), ("n_items", (False, True))],
)
def test_where_the_label_tells_nothing_the_name_decides_or_it_is_fed_both_ways(name, expected):
    random = np.random.default_rng(0)
    assert tuple(roles(name, random.integers(300, size=ROWS), 0.2, random).values()) == expected


def test_a_typed_header_gives_the_role_and_is_no_part_of_the_name(save):
    header = "user_id:token\tn:float\tseen:token_seq\tv:float_seq\tlabel:float\n"
    samples = inferred(save("a.inter", header + "7\t3\t4 5\t0.5 1\t1\n8\t2\t6\t2 0.25\t0\n"))
    assert samples["ids"] == [[cleave.hash(user, "user_id")] for user in (7, 8)]
    assert samples["dense"] == [[3, 0.5, 1], [2, 2, 0.25]]
    assert samples["seen:token_seq"] == [
        cleave.hash(each, "seen").tolist() for each in ([4, 5], [6])
    ]


MOMENTS = [datetime.datetime(2024, 5, 2, 13, 5), datetime.datetime(2024, 5, 19, 0, 30)]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        *(
            ("when", lambda moment, form=form: moment.strftime(form))
            for form in (
                *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.5Z", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M"),
                *("%m/%d/%y %I:%M %p", "%d/%m/%Y %H:%M", "%d %B %Y %H:%M", "%b %d, %Y %H:%M"),
                *("%a, %d %b %Y %H:%M:%S GMT", "%d/%b/%Y:%H:%M:%S +0000"),
            )
        ),
        ("when", lambda moment: (moment + datetime.timedelta(hours=2)).isoformat() + "+02:00"),
        *(
            ("when", lambda moment, unit=unit: pd.Timestamp(moment).value // unit)
            for unit in (1, 10**6, 10**9)
        ),
        ("hour", lambda moment: moment.strftime("%y%m%d%H")),
        ("dt", lambda moment: moment.strftime("%Y%m%d%H%M")),
        (
            "event_date",
            lambda moment: (moment - datetime.datetime(1899, 12, 30)) / datetime.timedelta(1),
        ),
    ],
)
def test_times_give_the_hour_and_the_weekday(save, name, write):
    path = save(
        "a.csv", pd.DataFrame({"label": [0, 1], name: map(write, MOMENTS)}).to_csv(index=False)
    )
    assert inferred(path)["ids"] == [
        [cleave.hash(moment.hour, f"{name}.hour"), cleave.hash(moment.weekday(), f"{name}.weekday")]
        for moment in MOMENTS
    ]
    assert cleave.Schema.infer(path, categorical=name).categorical == (name,)


def test_a_part_of_a_time_that_never_changes_is_left_out():
    def described(*cells):
        return str(cleave.Schema.infer({"label": [0, 1], "x": [1, 2], "when": list(cells)}))

    assert "categorical (1): when.weekday" in described("2024-05-02", "2024-05-03")
    assert "categorical (1): when.hour" in described("2024-05-02 09:00", "2024-05-02 10:00")
    assert "ignored, times within one hour (1): when" in described("2024-05-02", "2024-05-02")


@pytest.mark.parametrize("model", ["mf", "two_tower"])
def test_a_time_is_neither_the_user_nor_the_item(model):
    data = {"user": ["a", "b"], "item": ["c", "d"], "rating": [1.5, 4], "when": MOMENTS}
    schema = cleave.Schema.infer(data)
    (feed,) = schema.dataset(data)
    with cleave.Trainer(models.build(model, models.Features.of(schema))) as trainer:
        trainer.train(schema.dataset(data))
        if model == "mf":
            assert [trainer.row_count(table) for table in ("user", "item", "context")] == [2, 2, 4]
            assert trainer.read("item", cleave.hash(["c", "d"], "item")).all()
        else:
            later = {"ids": np.c_[feed["ids"][:, :2], feed["ids"][::-1, 2:]]}
            first, second = (
                trainer.predict({"ids": each["ids"]}, ["item", "query"]) for each in (feed, later)
            )
            np.testing.assert_array_equal(first["item"], second["item"])
            assert not np.array_equal(first["query"], second["query"])


def test_a_wild_value_neither_swamps_a_step_nor_flattens_its_column():
    prices = np.random.default_rng(0).normal(50, 10, 1000)
    data = {"label": [0, 1] * 500, "price": prices}
    wild = data | {"price": np.r_[prices[:-1], 1e12]}
    for seen in (data, wild):
        dense = np.ravel(joined(cleave.Schema.infer(seen).dataset(wild))["dense"])
        np.testing.assert_allclose(
            dense[:-1], (prices[:-1] - prices.mean()) / prices.std(), atol=0.01
        )
        assert dense[-1] == 16


def test_a_wild_label_is_a_bad_line():
    schema = cleave.Schema.infer({"x": [1, 2, 3], "label": [0.5, 2.5, 1.5]})
    with pytest.raises(
        cleave.Error, match=r"row 2, column 2 \(label\): the label '1000000000' lies more"
    ):
        joined(schema.dataset({"x": [1, 2], "label": [300, 10**9]}))


@pytest.mark.parametrize("entry", ["{}:{}", "0:{}:{}"], ids=["libsvm", "libffm"])
def test_the_values_of_sparse_formats_are_scaled(save, entry):
    values = np.array([[1, 3000], [0.5, 40]])
    path = save(
        "a.txt",
        "".join(
            f"{i} {entry.format(1, a)} {entry.format(2, b)}\n" for i, (a, b) in enumerate(values)
        ),
    )
    for scaling, expected in {
        "none": values,
        "log": np.log1p(values),
        "auto": np.log1p(values),
        "standard": values / np.sqrt(np.mean(values**2)),
    }.items():
        np.testing.assert_allclose(
            inferred(path, scaling=scaling)["features.weights"], expected, 1e-6
        )


def test_each_column_can_have_its_own_scaling():
    data = {"label": [0, 1], "a": [1, 3], "b": [1, 3], "c": [1, 3]}
    dense = inferred(data, scaling={"a": "log", "b": "none"})["dense"]
    np.testing.assert_allclose(dense, [[np.log(2), 1, -1], [np.log(4), 3, 1]], 1e-6)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y"])
def test_the_order_of_day_and_month_is_settled_once(form):
    def table(*days):
        return {
            "label": [0] * len(days),
            "day": [datetime.date(2024, 3, day).strftime(form) for day in days],
        }

    schema = cleave.Schema.infer(table(4, 5, 6))
    assert (
        joined(schema.dataset(table(4, 11, 18, 25)))["ids"] == [[cleave.hash(0, "day.weekday")]] * 4
    )
    other = "03/18/2024" if form[1] == "d" else "18/03/2024"
    with pytest.raises(cleave.Error, match="its day and month"):
        joined(schema.dataset({"label": [0], "day": [other]}))


@pytest.mark.parametrize("sentinel", [-999, 2**31 - 1, np.inf])
def test_a_value_that_stands_for_unknown_does_not_flatten_its_column(sentinel):
    prices = np.random.default_rng(0).normal(50, 10, 900)
    dense = np.ravel(
        inferred({"label": [0, 1] * 500, "price": np.r_[prices, [sentinel] * 100]}, scaling="auto")[
            "dense"
        ]
    )
    np.testing.assert_allclose(dense[:900], (prices - prices.mean()) / prices.std(), atol=1e-5)
    assert 3 < abs(dense[-1]) <= 16


def test_amounts_with_a_long_tail_are_logged_whatever_their_unit():
    revenue = np.random.default_rng(0).lognormal(3, 2, 2000).round(2)
    assert "numeric, log, standardised (1): revenue" in str(
        cleave.Schema.infer({"label": [0, 1] * 1000, "revenue": revenue})
    )
