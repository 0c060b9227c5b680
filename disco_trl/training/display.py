"""Show a few samples on the console and in trackers that take tables."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..ebm.records import Scored
from ..ebm.target import Target
from ..scorers.calling import printable, text_of
from .config import GDCConfig


def show_samples(args: GDCConfig, target: Target, batch: Scored, step: int) -> None:
    if args.process_index or not args.num_completions_to_print:
        return
    shown = batch.spaced(args.num_completions_to_print)
    names = ["prompt", "completion", *target.declaration.features, *target.declaration.rewards]
    values = [[*own.values(), *paid] for own, paid in zip(target.readable(shown), shown.rewards.tolist(), strict=True)]
    rows = [
        [text_of(prompt.asked), text_of(completion), *(v if isinstance(v, str) else f"{v:.3g}" for v in scores)]
        for prompt, completion, scores in zip(shown.prompts, shown.completions, values, strict=True)
    ]
    table = Table(title=f"Step {step}")
    for name in names:
        table.add_column(Text(name))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(stderr=True).print(table)
    if "wandb" in args.report_to:
        import wandb

        if wandb.run is not None:
            wandb.log({"completions": wandb.Table(columns=names, data=rows)})
