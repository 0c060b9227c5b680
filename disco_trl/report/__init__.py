"""One self-contained HTML page per run, and its figures as images."""

import base64
import io
import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..ebm.saving import write_text
from ..measuring.statistics import LABELS
from ..training import folders
from ..training.trainer import DistributionalTrainer
from .notebook import Report
from .record import migrated, run_record

__all__ = ["folder_of", "render_report", "run_record", "write_report"]


def folder_of(output_dir: str | Path) -> Path:
    """The report quotes prompts, and `Trainer` uploads no name that starts with an underscore."""
    return Path(output_dir, "_report")


def write_report(
    trainer: DistributionalTrainer, tolerance: float | None = None, max_samples: int | None = None
) -> Report:
    """Evaluate if need be, then write `_report/report.html`, `_report/run.json` and `figures/*.png` in `output_dir`.

    Args:
        trainer: A `DistributionalTrainer`.
        tolerance: How far from a goal its whole 95% interval may be. None means a tenth of the feature's deviation.
        max_samples: The most samples for a verdict. None means 16 times `eval_samples`, or 4 times for each group.

    Returns:
        The record that the page shows, with its `results`, its `verdict` as a sentence, and as one word, its `outcome`.
        A notebook shows it with its figures.
    """
    record = run_record(trainer, tolerance, max_samples)
    if trainer.args.should_save:
        trainer.output.claim(Path(trainer.args.output_dir))
        write_text(folder_of(trainer.args.output_dir) / "run.json", json.dumps(record, ensure_ascii=False))
        return Report(record, render_report(trainer.args.output_dir).images)
    return Report(record, {})


def render_report(output_dir: str | Path) -> Report:
    """Write the page and the figures from a run's stored record. No model is loaded."""
    from .figures import draw_figures

    file = folder_of(output_dir) / "run.json"
    if not file.is_file():
        raise FileNotFoundError(f"{output_dir} has no finished run to report on: {file} is missing.")
    record, images, keys = migrated(json.loads(file.read_bytes())), {}, {}
    for name, figure in draw_figures(record).items():
        keys[name] = figure.get_label()
        figure.savefig(image := io.BytesIO(), format="png", dpi=110, metadata={"Description": keys[name]})
        folders.write(output_dir, f"figures/{name}.png", image.getvalue())
        images[name] = base64.b64encode(image.getvalue()).decode()
    environment = Environment(loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined)
    write_text(
        file.with_name("report.html"),
        environment.get_template("page.html.jinja").render(images=images, keys=keys, labels=LABELS, **record),
    )
    return Report(record, images)
