"""Goals as people write them, in Python, YAML and spreadsheets."""

import io
import math

import pytest

from disco_trl import scorers
from disco_trl.cli import declared
from disco_trl.cli.options import parse
from disco_trl.ebm.declaration import declare
from disco_trl.ebm.goals import read_goal
from disco_trl.scorers.base import to_dict

CHOICE = scorers.Choice(["Yes", "No"])


def shares(goal, scorer=CHOICE):
    return {label: low for label, (low, _) in read_goal("It", goal, scorer).items()}


@pytest.mark.parametrize(
    "goal",
    [
        {"Yes": 0.35, "No": 0.65},
        {"yes ": "35%", "NO": "65 %"},
        {"Yes": "0,35", "No": ",65", "Maybe": None},
        {"Yes": 35, "No": "65"},
        [0.35, 0.65],
        '{"Yes": 0.35, "No": "65%"}',
        "Yes: 35%, No: 65%",
        "Yes=0,35; No=0,65",
    ],
)
def test_spellings_of_shares_agree(goal):
    assert shares(goal) == pytest.approx({"Yes": 0.35, "No": 0.65})


def test_rounding_is_undone_and_a_real_remainder_is_left():
    assert shares({"a": "33%", "b": "33%", "c": "33%"}, len) == pytest.approx(dict.fromkeys("abc", 1 / 3))
    assert shares({"a": 0.5, "b": 0.47}, len) == {"a": 0.5, "b": 0.47}
    assert read_goal("It", {"Yes": (None, "20%")}, CHOICE) == {"Yes": (-math.inf, 0.2)}


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"Yes": 0.5, "No": 0.4}, "sum to only 90.0%. If the rest is for other replies"),
        ({"Yes": 0.6, "No": 0.6}, "sum to 120.0%"),
        ({"Yes": 120, "No": 30}, "for 'Yes', is 120"),
        ({"Yes": "35%", "No": "65"}, "for 'No', is '65'"),
        ({"Yes": "n/a", "No": 1}, "for 'Yes', is a number or"),
        ({"Yess": 1}, "Did you mean 'Yes'"),
        ({"Yes": 0.5, "yes": 0.5}, "twice"),
        (0.5, "has 2 labels"),
    ],
)
def test_bad_shares_name_their_fault(goal, message):
    with pytest.raises(ValueError, match=message):
        read_goal("It", goal, CHOICE)


def test_a_mean_that_could_be_read_two_ways_is_refused():
    with pytest.raises(ValueError, match="1234 or 1.234"):
        read_goal("It", "1,234", len)


def test_label_scorers():
    texts = [" yes.\n", "No", "Yes, sir", "No"]
    assert CHOICE(completions=texts, completion_finished=[True, True, True, False]) == ["Yes", "No", "other", "other"]
    joint = scorers.Joint(CHOICE, scorers.Bins(scorers.Length("characters"), [3, 8], ["s", "m", "l"]))
    assert scorers.from_dict(to_dict(joint))(completions=texts[:3]) == ["Yes & m", "No & s", "other & l"]
    table = {"Yes": {"s": 0.5}, ("No", "l"): 0.5}
    assert shares(table, joint) == {"Yes & s": 0.5, "No & l": 0.5} and len(shares("uniform", joint)) == 6
    assert scorers.Finished()(completions=["a", "b"], completion_finished=[True, False]) == [True, False]


def job(tmp_path, sheet, config):
    (tmp_path / "sheet.csv").write_text(sheet)
    start = "model_name_or_path: none\nuse_cpu: true\nfeatures: {answer: {type: choice, options: [Yes, No]}}\n"
    (tmp_path / "job.yaml").write_text(start + config.replace("SHEET", str(tmp_path / "sheet.csv")))
    options = parse(["--config", str(tmp_path / "job.yaml")], io.StringIO())
    declared.resolve(options)
    config = options.config
    return declare(config.features, config.moments, moment_columns=config.moment_columns), declared.prompts(options)


def test_a_sheet_with_a_column_for_each_label(tmp_path):
    sheet = "Poll 2020\n\nPrompt;YES;no;Total\nTea?;35%;64%;99%\nRum?;0,2;0,8;1\nMilk?;;1;1\nTotal;55%;244%;\n"
    declaration, rows = job(tmp_path, sheet, "dataset_name: SHEET\nmoment_columns: {answer: [Yes, No]}")
    found = [declaration.for_row(row, "it").shares["answer"]["Yes"][0] for row in list(rows)[:2]]
    assert len(rows) == 3 and found == pytest.approx([35 / 99, 0.2])
    with pytest.raises(ValueError, match="Column 'Yes' of row 3 is empty"):
        declaration.for_row(rows[2], "row 3")


def test_a_sheet_with_a_row_for_each_label(tmp_path):
    declaration, _ = job(tmp_path, "Answer,Share\nyes,35%\nno,65%\nTOTAL:,100%\n", "moments: {answer: {file: SHEET}}")
    assert declaration.shares == {"answer": {"Yes": (0.35, 0.35), "No": (0.65, 0.65)}}
