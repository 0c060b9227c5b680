"""`disco-trl report`."""

from ..report import folder_of, render_report
from .options import Options
from .shared import emit


def report(options: Options) -> int:
    record = render_report(options.config.output_dir)
    emit(options, {"verdict": record["verdict"], "report": str(folder_of(options.config.output_dir) / "report.html")})
    return 0
