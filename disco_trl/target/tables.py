"""Results as plain rows."""

from typing import Any

import pandas as pd


class Table(list[dict[str, Any]]):
    """A list of dicts that prints as a table."""

    def to_pandas(self) -> pd.DataFrame:
        return pd.DataFrame(list(self))

    def __str__(self) -> str:
        return self.to_pandas().fillna(float("nan")).to_string(index=False, na_rep="", float_format="{:.4g}".format)
