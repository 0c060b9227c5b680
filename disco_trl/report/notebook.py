"""A run's record, as a notebook shows it."""

from collections.abc import Mapping
from html import escape
from typing import Any

from ..ebm.tables import Table
from ..kinds import Record

_COLUMNS = ("quantity", "feature", "group", "goal", "before", "after", "after_low", "after_high", "verdict")


class Report(dict[str, Any]):
    """The record as a dict. `images` holds its figures by name, as PNG in base 64."""

    def __init__(self, record: Record, images: Mapping[str, str]) -> None:
        super().__init__(record)
        self.images = images

    def _repr_html_(self) -> str:
        figures = (f'<img alt="{escape(name)}" src="data:image/png;base64,{png}">' for name, png in self.images.items())
        table = Table({name: row[name] for name in _COLUMNS} for row in self["results"])
        verdict = f'<p class="tex2jax_ignore mathjax_ignore">{escape(self["verdict"])}</p>'
        return "\n".join([verdict, *figures, table._repr_html_()])
