"""Whole numbers of rows for shares."""

import numpy as np

_SLACK = 1e-9


def apportion(shares: np.ndarray, rows: int, owed: np.ndarray) -> np.ndarray:
    """Counts that sum to `rows`, each its share rounded up or down.

    Args:
        shares: They sum to 1.
        rows: The total.
        owed: How far each label's earlier counts fell short. The largest remainders, with this added, round up.
    """
    exact = shares * rows
    counts = np.floor(exact + _SLACK).astype(int)
    claims = np.where(exact - counts > _SLACK, exact - counts + owed, -np.inf)
    counts[np.argsort(-claims, kind="stable")[: rows - counts.sum()]] += 1
    return counts


def count_bounds(shares: np.ndarray, closed: bool, rows: int, owed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and most rows for each label, and in a last place, for all other labels together.

    Args:
        shares: Each label's low and high, `(2, labels)`.
        closed: Whether other labels are forbidden.
        rows: The total.
        owed: As for `apportion`, `(labels + 1,)`.

    Returns:
        The bounds, `(2, labels + 1)`, which some counts that sum to `rows` meet; and what rounding now owes each.
    """
    low, high = shares.clip(0, 1)
    fixed = np.where(low == high, low, 0.0)
    whole = np.append(fixed, max(1 - fixed.sum(), 0.0))
    counts = apportion(whole / whole.sum(), rows, owed)
    ranged, left = low < high, counts[-1]
    least, most = np.ceil(low * rows - _SLACK)[ranged], np.floor(high * rows + _SLACK)[ranged]
    if (least > most).any() or least.sum() > left or (closed and most.sum() < left):  # Too few rows to be within them.
        least, most = np.floor(low * rows + _SLACK)[ranged], np.ceil(high * rows - _SLACK)[ranged]
    bounds = np.stack([counts, counts])
    bounds[:, :-1][:, ranged] = least, most
    bounds[:, -1] = (0, 0) if closed else (max(left - most.sum(), 0), left - least.sum())
    return bounds, whole * rows - counts
