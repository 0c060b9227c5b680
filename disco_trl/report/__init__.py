"""One self-contained HTML page per run, and its figures as images."""

import base64
import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..ebm.saving import write_text
from .record import run_record

__all__ = ["folder_of", "render_report", "run_record", "write_report"]


def folder_of(output_dir: str | Path) -> Path:
    """The report quotes prompts, and `Trainer` uploads no name that starts with an underscore."""
    return Path(output_dir, "_report")


def write_report(trainer: Any, tolerance: float = 0.02) -> dict[str, Any]:
    """Evaluate if need be, then write `_report/report.html`, `_report/run.json` and `figures/*.png` in `output_dir`.

    Args:
        trainer: A `DistributionalTrainer`.
        tolerance: How far a 95% interval may be from a goal that counts as met.

    Returns:
        The record that the page shows, with its `verdict` and `results`.
    """
    record = run_record(trainer, tolerance)
    if trainer.args.should_save:
        write_text(folder_of(trainer.args.output_dir) / "run.json", json.dumps(record, ensure_ascii=False))
        render_report(trainer.args.output_dir)
    return record


def render_report(output_dir: str | Path) -> dict[str, Any]:
    """Write the page and the figures from a run's stored record. No model is loaded."""
    from .figures import draw_figures

    file = folder_of(output_dir) / "run.json"
    if not file.is_file():
        raise FileNotFoundError(f"{output_dir} has no finished run to report on: {file} is missing.")
    record, images = json.loads(file.read_bytes()), {}
    for name, figure in draw_figures(record).items():
        path = Path(output_dir, "figures", f"{name}.png")
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=110)
        images[name] = base64.b64encode(path.read_bytes()).decode()
    environment = Environment(loader=PackageLoader(__name__, ""), autoescape=True, undefined=StrictUndefined)
    write_text(
        file.with_name("report.html"), environment.get_template("page.html.jinja").render(images=images, **record)
    )
    return record
