"""Results as plain rows."""

from typing import Any

import pandas as pd


class Table(list[dict[str, Any]]):
    """A list of dicts that prints as a table."""

    def to_pandas(self) -> pd.DataFrame:
        return pd.DataFrame(list(self))

    def __str__(self) -> str:
        cells = pd.DataFrame([{name: _cell(value) for name, value in row.items()} for row in self]).fillna("")
        return cells.loc[:, (cells != "").any()].to_string(index=False)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
