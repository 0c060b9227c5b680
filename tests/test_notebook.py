"""What a notebook shows of each result."""

import json

import tiny

from disco_trl import Table
from disco_trl.report import write_report

HOSTILE = "<script>$x$</script>"


def test_results_show_as_tables_and_figures_and_text_stays_text(tmp_path):
    goals = {"features": {HOSTILE: tiny.HAS["a"]}, "moments": {HOSTILE: 0.5}}
    trainer = tiny.trainer(tmp_path, prompts=[HOSTILE], max_steps=2, eval_samples=64, **goals)
    fit = trainer.fit()
    trainer.train()
    report = write_report(trainer, max_samples=64)
    for result in (fit, trainer.evaluation, trainer.evaluation.table(), trainer.sample(2), report):
        page = result._repr_html_()
        assert "<table" in page and "&lt;script&gt;" in page and "<script>" not in page
    assert 'src="data:image/png;base64,' in report._repr_html_()
    assert json.loads(json.dumps(report))["outcome"] == report["outcome"]


def test_a_long_table_is_shortened_only_in_a_notebook():
    table = Table({"row": index} for index in range(1000))
    assert table._repr_html_().count("<tr") < 110 and len(str(table).splitlines()) == 1001
    assert "<table" in Table()._repr_html_()
