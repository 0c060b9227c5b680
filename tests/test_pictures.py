"""The report's and the card's figures, and the names in them."""

import warnings

import pytest
import tiny
from matplotlib.font_manager import fontManager

from disco_trl import scorers
from disco_trl.ebm.describing import in_words
from disco_trl.report import write_report
from disco_trl.report.figures import draw_figures
from disco_trl.report.lettering import Lettering

pytestmark = pytest.mark.usefixtures("short_study")

NAMES = {"a": "是", "b": "$no$"}


def test_a_label_feature_has_a_bar_chart_in_the_report_and_the_card(tmp_path, monkeypatch):
    monkeypatch.setattr(fontManager, "ttflist", [font for font in fontManager.ttflist if "DejaVu" in font.name])
    features = {"答案": lambda completions: [NAMES.get(text[:1], "else") for text in completions]}
    declared = {
        "features": features,
        "moments": {"答案": {"是": 0.5, "$no$": (0.1, 0.3)}},
        "constraints": ~tiny.HAS["d"],
    }
    trainer = tiny.trainer(tmp_path, **declared, max_steps=2, eval_samples=64, fit_samples=256, warm_start=False)
    trainer.train()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        record = write_report(trainer, tolerance=1.0)
    trainer.create_model_card()
    (plot,) = draw_figures(record)["shares"].axes
    bars = {group.get_label(): [bar.get_width() for bar in group] for group in plot.containers}
    results = {(row["quantity"], row["feature"]): row for row in record["results"]}
    assert bars["wanted"] == [0.5, 0.1]
    for when in ("before", "after"):
        assert bars[when] == pytest.approx([results["moment", f"答案={name}"][when] for name in ("是", "$no$", "else")])
        assert f"{results['share_distance', '答案'][when]:.2g} {when}" in plot.get_title("left")
    page, card = ((tmp_path / name).read_text() for name in ("_report/report.html", "README.md"))
    assert "[1] 是" in page and "figures/shares.png)\n\n&#91;1&#93; 是" in card
    assert '| not: mentions any of "d" | 1 |' in card and "<th>not: mentions any of &#34;d&#34;</th>" in page


def test_an_installed_font_is_used_for_what_the_usual_one_lacks():
    letter = Lettering(["\N{SCRIPT SMALL G} é"])  # Matplotlib's STIX fonts have it.
    assert letter("\N{SCRIPT SMALL G}") == "\N{SCRIPT SMALL G}" and len(letter.families) == 2 and not letter.key()


def test_scorers_are_described_in_words():
    bins = scorers.Bins(scorers.Length("words"), [3, 9])
    assert in_words(bins).startswith("length in words, in bins cut at 3")
    either = scorers.Regex("x+", ignore_case=True) | scorers.Finished()
    assert in_words(either & scorers.ValidJSON()).startswith(
        '(matches "x+" (ignore case) or ends before the length cap) and is valid JSON'
    )
