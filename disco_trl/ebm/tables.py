"""Results as plain rows."""

import pandas as pd

from ..kinds import Record

_SHOWN = 100


class Table(list[Record]):
    """A list of dicts that prints as a table, on a console or in a notebook."""

    def to_pandas(self) -> pd.DataFrame:
        return pd.DataFrame(list(self))

    def __str__(self) -> str:
        return self._cells().to_string(index=False)

    def _repr_html_(self) -> str:
        """Cells are users' text: pandas escapes them, and the classes stop a notebook reading `$` as a formula."""
        return self._cells().to_html(index=False, border=0, max_rows=_SHOWN, classes="tex2jax_ignore mathjax_ignore")

    def _cells(self) -> pd.DataFrame:
        cells = pd.DataFrame([{name: _cell(value) for name, value in row.items()} for row in self]).fillna("")
        return cells.loc[:, (cells != "").any()]


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
