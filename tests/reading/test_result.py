"""From the readers' files to the result. The answers here are made up by the tests."""

import csv
import io
import json
import shutil

import numpy as np
import pytest

from tests.support.forked import command
from tests.support.studies import cases_of
from unet3d.evaluation.reading.answers import read_answers
from unet3d.evaluation.reading.key import Key
from unet3d.evaluation.reading.reader_accuracy import auc, fleiss_kappa, share
from unet3d.runtime.errors import InputError

HEADER = ["case", "volume", "reader", "answer", "confidence", "note", "format_version"]
NOTE = '=1+1; "süß", <b>\nzwei'


def rows_of(study, reader="Ä", answer=None):
    return [
        [each["case"], each["volume"], reader, answer or each["truth"], 4, "'" + NOTE, 1]
        for each in cases_of(study)
    ]


def save(path, rows, header=HEADER, encoding="utf-8-sig", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def read(study, *paths):
    return read_answers(paths, Key.read(study / "key.json"))


@pytest.mark.parametrize(
    "saved_as",
    [
        {"encoding": "utf-8", "lineterminator": "\n"},
        {"delimiter": ";"},
        {"delimiter": "\t", "encoding": "utf-16"},
    ],
)
def test_answers_that_have_been_through_a_spreadsheet_load_alike(study, tmp_path, saved_as):
    rows = rows_of(study)
    expected = read(study, save(tmp_path / "clean.csv", rows))
    assert expected["Ä"][1].note == NOTE
    edited = [[f"{r[0]}.0", *r[1:3], r[3].title(), "4.0", *r[5:], "x"] for r in reversed(rows)]
    header = [name.title() for name in (*HEADER, "my column")]
    assert (
        read(study, save(tmp_path / "a.csv", [*edited, [""] * 8], header, **saved_as)) == expected
    )


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, "99", "line 2: this study has no case 99"),
        (1, "v0", "line 2: this study has no case 1 with the volume 'v0'"),
        (3, "maybe", "Write real, synthetic or nothing"),
        (4, "6", "Write 1, 2, 3, 4 or 5"),
        (6, "2", "version"),
    ],
)
def test_a_wrong_cell_is_named(study, tmp_path, column, value, message):
    rows = [[*row[:5], "", 1] for row in rows_of(study)]
    rows[0][column] = value
    with pytest.raises(InputError, match=message):
        read(study, save(tmp_path / "a.csv", rows))


def test_no_answer_counts_twice(study, tmp_path):
    rows = rows_of(study)
    with pytest.raises(InputError, match="second row for case 1"):
        read(study, save(tmp_path / "a.csv", [*rows, rows[0]]))
    with pytest.raises(InputError, match="both hold answers of Ä"):
        read(study, save(tmp_path / "a.csv", rows), save(tmp_path / "b.csv", rows))


def test_the_result_of_a_perfect_reader_and_of_one_who_doubts_nothing(study, tmp_path):
    study = shutil.copytree(study, tmp_path / "study")
    right = save(tmp_path / "a.csv", rows_of(study, "A"))
    trusting = save(tmp_path / "b.csv", rows_of(study, "B", "real"))
    command("reading", study, "--answers", right, trusting).require(0, "1 of 2 readers")
    result = json.loads((study / "result.json").read_text())
    names = "accuracy", "sensitivity", "specificity", "auc"
    found = [[reader[name]["value"] for name in names] for reader in result["readers"].values()]
    assert found == [[1, 1, 1, 1], [0.5, 0, 1, 0.5]]
    assert result["agreement"]["kappa"]["value"] == pytest.approx(-1 / 3)
    assert "&lt;b&gt;" in (study / "result.html").read_text("utf-8")


def test_wilsons_interval_and_fleiss_kappa_match_worked_examples():
    found = share([True] * 8 + [False] * 2)
    assert (found.low, found.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    # 70% agree, where the pooled shares of 0.55 and 0.45 give 50.5% by chance.
    table = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [20, 5, 10, 15], axis=0)
    assert fleiss_kappa(table) == pytest.approx((0.7 - 0.505) / (1 - 0.505))


@pytest.mark.parametrize(("shift", "true"), [(0, 0.5), (1.812, 0.9)])
def test_the_interval_of_the_auc_holds_the_truth(shift, true):
    draws = np.random.default_rng(0).normal([[shift], [0]], 1, (300, 2, 20))
    found = [auc(list(positive), list(negative)) for positive, negative in draws]
    assert 0.92 < np.mean([each.low <= true <= each.high for each in found]) < 0.995
