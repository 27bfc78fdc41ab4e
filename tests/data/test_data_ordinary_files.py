"""A file as people save it reads as a clean one does, or the message says what to pass."""

import bz2
import gzip
import io
import lzma

import pandas as pd
import pyarrow as pa
import pytest

import cleave
from support.feeds import inferred, joined

CLEAN = "click,user_id,city,price\n1,260,Köln,2.5\n0,7,New York,-4\n0,260,Oslo,\n1,8,Oslo,1200\n"
HEADER, BODY = CLEAN.split("\n", 1)
SAMPLES = {
    "label": [[1], [0], [0], [1]],
    "ids": [
        [cleave.hash(user, "user_id"), cleave.hash(city, "city")]
        for user, city in [(260, "Köln"), (7, "New York"), (260, "Oslo"), (8, "Oslo")]
    ],
    "dense": [[2.5], [-4], [0], [1200]],
}
SPELLINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "hive": CLEAN.replace(",", "\1"),
    "two colons": CLEAN.replace(",", "::"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces around cells": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "header in words": "Click, User ID ,CITY,Price\n" + BODY,
    "commented header": "# " + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Clicks of May\n\n" + CLEAN,
    "padded titles": "Clicks,,,\nExported,2024-05-01,,\n,,,\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "floats": CLEAN.replace("260", "260.0").replace("\n1,", "\n1.0,").replace("1200", "1.2E+03"),
    "floats with decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("260", "260,0"),
    "ids kept as text": CLEAN.replace("260", '="260"'),
    "no-break spaces in the header": "click\u00a0,user\u00a0id,city,price\n" + BODY,
    "comment as wide as the table": "# made on Monday, at noon, by hand, in haste\n" + CLEAN,
    "signs": CLEAN.replace("\n0,", "\n-1,"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "word for missing": CLEAN.replace("Oslo,\n", "Oslo,N/A\n"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_of_one_file(save, text):
    path = save("other.csv", text)
    schema = cleave.Schema.infer(save("clean.csv", CLEAN), scaling="none")
    assert inferred(path) == SAMPLES
    assert joined(schema.dataset(path)) == SAMPLES


def test_a_later_file_needs_no_header(save):
    schema = cleave.Schema.infer(save("train.csv", CLEAN), scaling="none")
    assert joined(schema.dataset(save("test.csv", BODY))) == SAMPLES


@pytest.mark.parametrize(
    ("content", "advice", "options"),
    [
        (CLEAN.encode("cp1252"), "line 2: .* --encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "line 1: .* --encoding", {"encoding": "utf-16"}),
        (BODY, "--columns", {"columns": HEADER.split(",")}),
        (CLEAN.replace(",", "^"), "--separator", {"separator": "^"}),
        (CLEAN.replace("2.5", '"2,5"'), "--decimal", {"decimal": ","}),
    ],
    ids=["cp1252", "utf-16", "no header", "carets", "decimal comma"],
)
def test_the_message_names_the_option_that_helps(save, content, advice, options):
    path = save("a.csv", content)
    with pytest.raises(cleave.Error, match=advice):
        inferred(path, label="click")
    assert inferred(path, label="click", **options) == SAMPLES


@pytest.mark.parametrize("price", ['"1,200"', "1 200", "1\u00a0200", "$1200", "12 %"])
def test_dressed_numbers_do_not_pass_for_categories(save, price):
    with pytest.raises(cleave.Error, match="price"):
        inferred(save("a.csv", CLEAN.replace("1200", price)))


@pytest.mark.parametrize("separator", [None, "::"])
def test_ratings_between_two_colons_are_not_taken_for_slots(save, separator):
    path = save("ratings.dat", "1::1193::5::978300760\n2::661::3.5::978302109\n")
    samples = inferred(path, label=3, ids=[1, 2], separator=separator)
    assert samples == {"ids": [[1, 1193], [2, 661]], "label": [[5], [3.5]]}


def test_the_colons_of_an_address_separate_nothing(save):
    path = save("a.csv", "1,2001:db8::1\n0,2001:db8::2\n")
    assert inferred(path, label=1)["ids"] == [[cleave.hash(f"2001:db8::{i}", "2")] for i in (1, 2)]


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_point_that_could_group_thousands_is_asked_about(save, separator):
    text = "click;views\n1;912\n0;33.750\n".replace(";", separator)
    with pytest.raises(cleave.Error, match=r"line 3, column 2: the point in '33\.750'.*--decimal"):
        inferred(save("a.csv", text))
    assert inferred(save("a.csv", text), decimal=".")["dense"] == [[912], [33.75]]
    assert inferred(save("b.csv", f"{text}1{separator}2.5"))["dense"] == [[912], [33.75], [2.5]]


def test_a_separator_at_the_end_of_each_line_makes_no_last_column(save):
    text = "2.5,1,\n3,0,\n" * 150
    assert inferred(save("a.csv", text), label="last")["label"] == [[1], [0]] * 150
    with pytest.raises(cleave.Error, match=r"line 301: .* --columns"):
        inferred(save("b.csv", text + "4,1,x\n"), label="last")


def test_a_header_outranks_the_saved_order_of_columns(save):
    schema = cleave.Schema.infer(save("a.csv", BODY), columns=HEADER.split(","), scaling="none")
    backwards = "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines())
    assert joined(schema.dataset(save("b.csv", backwards))) == SAMPLES


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (BODY, {"header": False, "columns": HEADER.split(",")}),
        (pd.read_csv(io.StringIO(CLEAN)).to_parquet(), {"format": "parquet"}),
    ],
    ids=["no header", "parquet"],
)
def test_the_options_of_the_first_file_do_not_garble_a_clean_one(save, first, options):
    schema = cleave.Schema.infer(save("first", first), scaling="none", **options)
    assert joined(schema.dataset(save("clean.csv", CLEAN))) == SAMPLES


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_holds_until_another_is_named(save, encoding):
    first = save("first.csv", CLEAN.encode(encoding))
    schema = cleave.Schema.from_json(
        cleave.Schema.infer(first, scaling="none", encoding=encoding).to_json()
    )
    assert joined(schema.dataset(first)) == SAMPLES
    assert joined(schema.dataset(save("clean.csv", CLEAN), encoding="utf-8")) == SAMPLES


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_repeated_header_is_no_sample(save, mark):
    path = save("joined.csv", (mark + CLEAN) * 2)
    schema = cleave.Schema.infer(path, ignore="price")
    with pytest.raises(cleave.Error, match="line 6: this line repeats the header"):
        list(schema.dataset(path, labelled=False))
    assert joined(schema.dataset(path, skip_bad_lines=True))["ids"] == SAMPLES["ids"] * 2


@pytest.mark.parametrize(
    ("no", "yes", "slip"),
    [(0, 1, 2), (0, 1, 11), (0, 1, 0.1), ("no", "yes", "yse"), ("no", "yes", "NA")],
)
def test_a_slip_in_a_binary_label_is_a_bad_line(save, no, yes, slip):
    path = save("a.csv", "x,label\n" + f"1,{no}\n2,{yes}\n" * 100 + f"3,{slip}\n")
    with pytest.raises(cleave.Error, match=f"line 202, .* got '{slip}'; .* --task"):
        inferred(path)
    assert inferred(path, skip_bad_lines=True)["label"] == [[0], [1]] * 100
    assert len(cleave.Schema.infer(path, task="multiclass").classes) == 3


@pytest.mark.parametrize("word", ["-", "unknown"])
def test_amounts_with_a_word_for_gaps_do_not_pass_for_categories(save, word):
    path = save("a.csv", "label,price\n" + "".join(f"0,{i}.5\n1,{word}\n" for i in range(50)))
    with pytest.raises(
        cleave.Error, match=f"'price' holds amounts and also '{word}'.* --categorical"
    ):
        inferred(path)
    assert len(inferred(path, categorical="price")["ids"]) == 100


def test_libsvm_needs_no_label_to_be_scored(save):
    schema = cleave.Schema.infer(save("a.txt", "1 1:0.5 3:2\n0 2:1\n"), ids="features")
    samples = joined(schema.dataset(save("b.txt", "1:0.5 3:2\n2:1\n"), labelled=False))
    assert samples == {"features": [[1, 3], [2]], "features.weights": [[0.5, 2], [1]]}


def test_a_file_of_other_slots_is_not_one_of_empty_samples(save):
    schema = cleave.Schema.infer(save("a.txt", "click:1 user:7\nclick:0 user:8\n"))
    with pytest.raises(cleave.Error, match="expected the slots click, user, got item"):
        list(schema.dataset(save("b.txt", "item:7\n"), labelled=False))


def test_a_row_of_totals_is_no_sample(save):
    text = "shop,rating\nNorth,2\nTotal,3\nSouth,4\n"
    assert len(inferred(save("a.csv", text), header=True)["label"]) == 3
    path = save("b.csv", text.replace("Total", "East") + "Total,9\n\n")
    with pytest.raises(cleave.Error, match="line 5: this last line is a total"):
        inferred(path)
    assert inferred(path, skip_bad_lines=True)["label"] == [[2], [3], [4]]


def test_a_first_line_that_could_be_either_is_asked_about(save):
    path = save("a.csv", "answer,word\nyes,a\nno,b\n")
    with pytest.raises(cleave.Error, match="--header or --no-header"):
        inferred(path, label=1)
    assert len(inferred(path, label=1, header=True)["label"]) == 2


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("1,2.5,7", "1,2.5", r": expected 3 fields, got 2"),
        ("1,2.5,7", "1,2.5,7,7", r": expected 3 fields, got 4"),
        ("1,2.5,7", "1,two,7", r", column 2 \(x\): expected a number, got 'two'"),
        ("1,2.5,7", "1,1e39,7", r", column 2 \(x\): '1e39' is beyond the range"),
        ("1,2.5,7", f"1,2.5,{2**64}", r", column 3 \(u\): expected an id"),
        ("1,2.5,7", ",2.5,7", r", column 1 \(label\): the label is missing"),
        ("label:1 x:2.5 u:7", "label:1 x:2.5 7", r", field 3: expected slot:value"),
        ("label:1 x:2.5 u:7", "label:1 x:? u:z", r", slot u: expected an id"),
        ("1 3:2.5", "1 3:two", r", field 2: expected index:value"),
        ("1 0:3:2.5", "1 3:1", r", field 2: expected field:index:value"),
    ],
)
def test_a_bad_line_is_placed_or_on_request_counted(save, good, bad, message):
    path = save("a.txt", "\n".join([good] * 6 + [bad] + [good] * 3))
    options = {"columns": ["label", "x", "u"]} if "," in good else {}
    schema = cleave.Schema.infer(path, ids="u" if "7" in good else None, **options)
    with pytest.raises(cleave.Error, match=r"a\.txt, line 7" + message):
        list(schema.dataset(path, shuffle=True))

    data = schema.dataset(path, batch_size=4, skip_bad_lines=True)
    samples = joined(data)
    assert data.skipped == 1
    assert all(values == [values[0]] * 9 for values in samples.values())


@pytest.mark.parametrize("compress", [gzip.compress, lambda text: pa.compress(text, "zstd", True)])
def test_a_file_that_is_cut_short_is_not_taken_for_a_short_one(save, compress):
    path = save("a.csv.z", compress((CLEAN + BODY * 1000).encode())[:-6])
    with pytest.raises(cleave.Error, match=r"a\.csv\.z is cut short"):
        inferred(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no samples"),
        (HEADER, "no samples|--header"),
        (CLEAN + '1,5,"Oslo,3\n' + BODY, "line 6: a quote opens and is never closed"),
        (CLEAN + "-1,5,Oslo,3\n", "mix 0 and -1"),
        (CLEAN.replace("city", "price"), "both named 'price'"),
        (b"PAR1 and nothing more", "cannot read"),
        ('[\n  {\n    "click": 1\n  }\n]', "is JSON, but not one object on each line"),
        (b"PK\x03\x04\x14\x00", "a zip archive or a workbook; unpack it"),
        (bz2.compress(CLEAN.encode()), "bzip2; unpack it"),
        (lzma.compress(CLEAN.encode()), "xz; unpack it"),
        (CLEAN.replace("Köln", "K\0ln"), "line 2: this has a NUL byte"),
        (CLEAN.encode().replace(b"Oslo", b"\xf6\xab\x90\x8c"), "line 4: this is not UTF-8"),
    ],
    ids=[
        *("empty", "header only", "open quote", "three labels", "twin columns", "parquet"),
        *("json", "zip", "bzip2", "xz", "nul", "beyond unicode"),
    ],
)
def test_what_cannot_be_read_is_refused(save, content, message):
    with pytest.raises(cleave.Error, match=message):
        inferred(save("a.csv", content))


@pytest.mark.parametrize("title", ['TV 55" wide, new', 'say "hi"', '55"', 'a\\"b'])
def test_quotes_as_spark_escapes_them(save, title):
    escaped = title.replace("\\", "\\\\").replace('"', '\\"')
    path = save("a.csv", f'title,label\n"{escaped}",1\n"C:\\",0\n')
    assert inferred(path)["ids"] == [[cleave.hash(each, "title")] for each in (title, "C:\\")]


def test_lists_keep_their_points_in_a_file_with_decimal_commas(save):
    frame = pd.DataFrame(
        {
            "label": [0, 1],
            "x": [1.5, 2.25],
            "v": [[0.5, 1.5], [2.5, 0.25]],
            "tags": ["a:0.5|b:2", "c:0.25"],
        }
    )
    assert inferred(save("a.csv", frame.to_csv(sep=";", decimal=",", index=False))) == inferred(
        frame
    )
