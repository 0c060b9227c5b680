"""Read prompts, corpora and word lists as people save them, and write samples."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, IterableDataset

from ..scorers.base import suggestion

_SEPARATORS, _TITLE_ROWS = ",;\t|", 20
_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_TOTAL = re.compile(r"\W*((grand |sub-?)?totals?|sum|average|mean)\W*", re.IGNORECASE)
_SHARE_COLUMNS = ("share", "shares", "percent", "percentage", "%", "share (%)", "share %")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}). Save it again as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} holds null bytes, so it is not UTF-8 text. Save it again as UTF-8.")
    return text


def read_lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_shares(path: Path, feature: str) -> dict[str, str]:
    """From a sheet with a row for each label. They are under `label` or the feature's name, beside a `share` column."""
    heads, shares = {"label", feature.casefold()}, {}
    for line, raw in _table(path, ["label", feature]):
        row = {name.casefold(): cell for name, cell in raw.items()}
        label = row.pop(next(name for name in row if name in heads))
        columns = list(row) if len(row) == 1 else [name for name in row if name in _SHARE_COLUMNS]
        if len(columns) != 1:
            raise ValueError(f"{path} needs one column named 'share' beside its labels. It has {list(raw)}.")
        if _is_totals(label, raw):
            continue
        if not label or not row[columns[0]] or label in shares:
            fault = f"repeats {label!r}" if label in shares else f"has no {'share' if label else 'label'}"
            raise ValueError(f"{path}, line {line}, {fault}. Correct it, or delete the row.")
        shares[label] = row[columns[0]]
    return shares


def _is_totals(main: object, row: dict) -> bool:
    """Whether this is a sheet's row of totals. The word is in the main column, or in any if that is empty."""
    return any(isinstance(cell, str) and _TOTAL.fullmatch(cell) for cell in ([main] if main else row.values()))


def load_rows(
    source: str, main: Sequence[str], others: Sequence[str] = (), goals: Sequence[str] = (), **hub: Any
) -> Dataset | IterableDataset:
    """A dataset that has one of the columns in `main`. Those, `others` and `goals` are found in any letter case.

    A file that has columns of `goals` may have a row of their totals, which is left out.
    """
    path, others = Path(source).expanduser(), [*others, *goals]
    suffix = path.suffix.lower()
    if path.is_file() or suffix in _SUFFIXES:
        if suffix not in _SUFFIXES:
            raise ValueError(f"{source} is not a kind of file that can be read. Save it as {', '.join(_SUFFIXES)}.")
        if suffix == ".parquet":
            dataset = datasets.Dataset.from_parquet(str(path))
        else:
            read = _table if suffix in (".csv", ".tsv") else _lines if suffix == ".txt" else _json
            dataset = _from_rows(path, list(read(path, main)), main, others, goals)
    elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        dataset = datasets.load_from_disk(str(path))
        if isinstance(dataset, dict):
            if hub.get("split", "train") not in dataset:
                raise ValueError(f"{source} has only the splits {list(dataset)}. Choose with dataset_train_split.")
            dataset = dataset[hub.get("split", "train")]
    else:
        dataset = datasets.load_dataset(source, **{"split": "train", **hub})
    if dataset.column_names is None:
        return dataset
    names = _spelled(dataset.column_names, [*main, *others], source)
    if not {*main} & {*names}:
        raise ValueError(f"{source} has no column {' or '.join(map(repr, main))}. {suggestion(main[0], names)}")
    return dataset.rename_columns(
        {old: new for old, new in zip(dataset.column_names, names, strict=True) if old != new}
    )


def _spelled(names: Sequence[str], wanted: Sequence[str], where: object) -> list[str]:
    """The names, with each that differs from a wanted one only in case or spacing replaced by it."""
    spellings = {name.casefold(): name for name in wanted}
    found = [spellings.get(name.strip().casefold(), name.strip()) for name in names]
    for name in found:
        if name and found.count(name) > 1:
            raise ValueError(f"{where} has two columns named {name!r}.")
    return found


def _from_rows(
    path: Path, numbered: list[tuple[int, dict]], main: Sequence[str], others: Sequence[str], goals: Sequence[str]
) -> Dataset:
    rows = []
    for line, raw in numbered:
        row = dict(zip(_spelled(list(raw), [*main, *others], f"{path}, line {line},"), raw.values(), strict=True))
        if goals and _is_totals(row.get(main[0]), row):
            continue
        # Goals differ in form from row to row, and a dataset's column has one type.
        row |= {name: json.dumps(row[name]) for name in goals if not isinstance(row.get(name), str | None)}
        if not any(row.get(name) for name in main):
            hint = "" if {*main} & row.keys() else f" {suggestion(main[0], row)}"
            raise ValueError(f"{path}, line {line}, has no {main[0]!r}. Fill it in, or delete the row.{hint}")
        rows.append(row)
    if not rows:
        raise ValueError(f"{path} has no rows.")
    columns = dict.fromkeys(name for row in rows for name in row if name)
    return datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in columns})


def _lines(path: Path, main: Sequence[str]) -> Iterator[tuple[int, dict]]:
    return ((number, {main[0]: line}) for number, line in enumerate(read_lines(path), 1))


def _json(path: Path, main: Sequence[str]) -> Iterator[tuple[int, dict]]:
    """An array, or values one after another on any number of lines."""
    text, decoder, position, line = read_text(path), json.JSONDecoder(), 0, 1
    while start := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from error
        is_chat = isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]
        for item in value if isinstance(value, list) and not is_chat else [value]:
            yield line, item if isinstance(item, dict) else {main[0]: item}
        line += text.count("\n", start.start(), position)


def _table(path: Path, main: Sequence[str]) -> Iterator[tuple[int, dict]]:
    """The header is the first row that names a main column. It also shows which separator the file uses."""
    csv.field_size_limit(1 << 30)
    lines, wanted = io.StringIO(read_text(path)).readlines(), {name.casefold() for name in main}
    candidates = (
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:_TITLE_ROWS])
        for separator in _SEPARATORS
    )
    headers = [found for found in candidates if wanted & {cell.strip().casefold() for cell in found[2]}]
    if not headers:
        first = next((line.strip()[:80] for line in lines if line.strip()), "")
        raise ValueError(f"{path} has no header row with a column {main[0]!r}. It starts with {first!r}.")
    top, separator, header = max(headers, key=lambda found: (len(found[2]) > 1, -found[0], len(found[2])))
    # With one column there is no separator, and a comma is part of the text.
    separator = separator if len(header) > 1 else "\x1f"
    _spelled(header, main, path)
    reader = csv.reader(islice(lines, top + 1, None), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line, cells = top + 1 + reader.line_num, [cell.strip(" \t\xa0") for cell in cells]
            named = [name.strip() for name in header] + [""] * len(cells)
            if not any(cells) or cells == ["```"] or cells == named[: len(header)]:
                continue
            if any(named[len(cells) :]):
                raise ValueError(f"{path}, line {line}, has fewer values than the header has columns.")
            if any(cell and not name for name, cell in list(zip(named, cells, strict=False))[1:]):
                raise ValueError(
                    f"{path}, line {line}, has a value under no heading. Quote text that holds {separator!r}."
                )
            yield line, {name: cell for name, cell in zip(named, cells, strict=False) if name}
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {top + 1 + reader.line_num}, has a stray or unclosed quote: {error}."
        ) from error
