"""Results as plain rows."""

import pandas as pd

from ..kinds import Record


class Table(list[Record]):
    """A list of dicts that prints as a table."""

    def to_pandas(self) -> pd.DataFrame:
        return pd.DataFrame(list(self))

    def __str__(self) -> str:
        cells = pd.DataFrame([{name: _cell(value) for name, value in row.items()} for row in self]).fillna("")
        return cells.loc[:, (cells != "").any()].to_string(index=False)


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
