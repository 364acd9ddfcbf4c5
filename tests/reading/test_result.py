"""From the readers' files to the result. The answers here are made up by the tests."""

import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.support.forked import command
from tests.support.studies import cases_of
from unet3d.evaluation.reading.key import Key
from unet3d.evaluation.reading.panel import read_panel
from unet3d.evaluation.reading.reader_accuracy import auc, fleiss_kappa, share
from unet3d.evaluation.report.reading import reading_report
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
    return read_panel(paths, Key.read(study / "key.json"))


def report_on(study, *paths):
    return reading_report(read(study, *paths), Key.read(study / "key.json"))


@pytest.mark.parametrize(
    "saved_as",
    [
        {"encoding": "utf-8", "lineterminator": "\n"},
        {"delimiter": ";"},
        {"delimiter": ";", "encoding": "cp1252", "quoting": csv.QUOTE_ALL},
        {"lineterminator": "\r", "quoting": csv.QUOTE_NONNUMERIC},
        {"delimiter": "\t", "encoding": "utf-16"},
    ],
)
def test_answers_that_have_been_through_a_spreadsheet_load_alike(study, tmp_path, saved_as):
    rows = rows_of(study)
    expected = read(study, save(tmp_path / "clean.csv", rows))
    assert expected.readers["Ä"][1].note == NOTE
    edited = [[f"{r[0]}.0", *r[1:3], r[3].title(), "4,00", *r[5:], "x"] for r in reversed(rows)]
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


def test_rows_that_a_spreadsheet_took_for_single_cells_are_read_or_named(study, tmp_path):
    clean = save(tmp_path / "clean.csv", [[*row[:5], "a, b", 1] for row in rows_of(study)])
    header, *rows = csv.reader(clean.read_text("utf-8-sig").splitlines(), delimiter=";")
    panel = read(study, clean, save(tmp_path / "a.csv", rows, header, delimiter=";"))
    assert panel.readers == read(study, clean).readers
    assert panel.remarks or "has whole rows in one cell" in panel.left_out[0]


def test_no_answer_counts_twice(study, tmp_path):
    rows = rows_of(study)
    with pytest.raises(InputError, match="second row for case 1"):
        read(study, save(tmp_path / "a.csv", [*rows, rows[0]]))
    first = save(tmp_path / "a.csv", rows)
    panel = read(study, first, save(tmp_path / "b.csv", rows_of(study, "ä")))
    assert panel.readers == read(study, first).readers
    assert "count as one reader's" in panel.remarks[0]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("Dr Ä", ""),
        ("Dr Ä", "DR.  A\u0308"),
        ("Weiß", "WEISS"),
        ("Iş\u0131k İz", "IŞIK IZ"),
        ("JS", "j. s."),
    ],
)
def test_a_blank_or_respelt_name_makes_no_further_reader(study, tmp_path, name, other):
    rows = rows_of(study, name)
    expected = read(study, save(tmp_path / "a.csv", rows))
    rows[0][2] = rows[4][2] = other
    assert read(study, save(tmp_path / "a.csv", rows)) == expected


def test_a_doubt_about_whose_row_it_is_is_named(study, tmp_path):
    rows = [[*row[:5], "", 1] for name in ("A", "B") for row in rows_of(study, name)]
    assert list(read(study, save(tmp_path / "a.csv", rows)).readers) == ["A", "B"]
    assert "share no case" in read(study, save(tmp_path / "a.csv", rows[1:11])).remarks[0]
    rows[3][2] = ""
    with pytest.raises(InputError, match="line 5: the reader is blank, and could be B or A"):
        read(study, save(tmp_path / "a.csv", rows))


def test_the_files_of_one_reader_are_joined_unless_they_differ(study, tmp_path):
    rows = rows_of(study)
    whole, other = save(tmp_path / "a.csv", rows), save(tmp_path / "b.csv", rows_of(study, "B"))
    early = save(tmp_path / "early.csv", [[*row[:4], "", "'=1+", 1] for row in rows[:3]])
    assert read(study, early, whole).readers == read(study, whole).readers
    rows[6][4] = 1
    panel = read(study, whole, other, save(tmp_path / "late.csv", rows))
    assert list(panel.readers) == ["B"]
    assert "hold answers of Ä, which differ in case 7" in panel.left_out[0]


def test_a_bad_file_blocks_no_other(study, tmp_path):
    study = shutil.copytree(study, tmp_path / "study")
    unsure = save(tmp_path / "a.csv", [[*rows_of(study)[0][:4], "", "", 1]])
    wrong = save(tmp_path / "b.csv", rows_of(study, "B", "maybe"))
    (workbook := tmp_path / "c.xlsx").write_bytes(b"PK\x03\x04")
    said = "Ä gave no confidence for case 1", "could not be used", "'maybe'", "is a workbook"
    command("reading", study, "--answers", wrong, unsure, workbook).require(0, *said)
    result = json.loads((study / "result.json").read_text())
    assert (list(result["readers"]), len(result["left_out"])) == (["Ä"], 2)


@pytest.mark.parametrize(
    ("right", "wrong", "p_value"),
    [(4, 0, 2 / 16), (5, 0, 2 / 32), (6, 0, 2 / 64), (8, 2, 112 / 1024), (1, 9, 22 / 1024)],
)
def test_an_exact_test_decides_what_is_beyond_chance(study, tmp_path, right, wrong, p_value):
    rows = rows_of(study)[: right + wrong]
    for row in rows[right:]:
        row[3] = {"real": "synthetic", "synthetic": "real"}[row[3]]
    report = report_on(study, save(tmp_path / "a.csv", rows))
    found, is_beyond = report.as_json()["readers"]["Ä"], p_value < 0.05
    assert found["p_value"] == pytest.approx(p_value)
    assert report.conclusion.startswith(f"{is_beyond:d} of 1 readers")
    assert (found["accuracy"]["low"] <= 0.5 <= found["accuracy"]["high"]) != is_beyond
    assert ("too few cases" in str(report)) == (right + wrong < 6)


def test_a_confidence_that_sorts_the_cases_is_pointed_out(study, tmp_path):
    rows = [[*row[:3], "real", 5 if row[3] == "real" else 1] for row in rows_of(study)]
    assert "they sort the cases" in str(report_on(study, save(tmp_path / "a.csv", rows)))


def test_a_volume_that_a_stored_study_shows_twice_counts_once(study, tmp_path):
    key, rows = Key.read(study / "key.json"), rows_of(study)
    key = replace(key, cases=[*key.cases, replace(key.cases[0], case=11)])
    answers = save(tmp_path / "a.csv", [*rows, [11, *rows[0][1:]]])
    report = reading_report(read_panel([answers], key), key)
    assert report.as_json()["readers"]["Ä"]["answered"] == 10
    assert "Case 11 is the same volume as case 1" in str(report)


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


def test_the_exact_interval_and_fleiss_kappa_match_worked_examples():
    found = share([True] * 8 + [False] * 2)
    assert (found.low, found.high) == pytest.approx((0.4439, 0.9748), abs=1e-4)
    # 70% agree, where the pooled shares of 0.55 and 0.45 give 50.5% by chance.
    table = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [20, 5, 10, 15], axis=0)
    assert fleiss_kappa(table) == pytest.approx((0.7 - 0.505) / (1 - 0.505))


@pytest.mark.parametrize(("shift", "true"), [(0, 0.5), (1.812, 0.9)])
def test_the_interval_of_the_auc_holds_the_truth(shift, true):
    draws = np.random.default_rng(0).normal([[shift], [0]], 1, (300, 2, 20))
    found = [auc(list(positive), list(negative)) for positive, negative in draws]
    assert 0.92 < np.mean([each.low <= true <= each.high for each in found]) < 0.995
