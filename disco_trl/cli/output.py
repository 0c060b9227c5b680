"""The file that `sample` writes. Rows reach it as they are accepted, and an interrupted run can go on from them."""

import csv
import io
import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from ..ebm.saving import write_bytes, write_text
from ..kinds import Fields, Record
from ..sampling.samples import Sample, dataset_of, in_order


class SampleFile:
    """A hidden journal beside the file holds the job, its fit and whole samples, until the file is complete.

    A Parquet file cannot grow, so it stays empty until then.

    Attributes:
        header: What the journal of an interrupted run starts with, if there is one.
        earlier: That run's samples.
    """

    def __init__(self, path: Path, row_of: Callable[[Sample], Record], overwrite: bool, inputs: Iterable[Path]) -> None:
        self.name, self.path, self.kind, self.row_of = path, path.resolve(), path.suffix.lower(), row_of
        if self.kind not in (".jsonl", ".csv", ".parquet"):
            raise ValueError(f"output_file must end in .jsonl, .csv or .parquet, not {path.name!r}.")
        self._journal = self.path.with_name(f".{self.path.name}.resume")
        self.header: Record | None = None
        self.earlier: list[Sample] = []
        if path.is_dir():
            raise ValueError(f"output_file {path} is a folder.")
        if path.exists() and any(path.samefile(source) for source in inputs):
            raise ValueError(f"output_file {path} is one of this job's inputs. Choose another.")
        if path.exists() and not overwrite and not self._reopen() and path.stat().st_size:
            raise ValueError(f"{path} already exists. Choose another output_file, or pass --overwrite.")
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, samples: Iterable[Sample], header: Callable[[], Record]) -> list[Sample]:
        """Add these to `earlier`, and return all the rows. Nothing is replaced before the first comes."""
        kept = list(self.earlier)
        with ExitStack() as stack:
            for sample in samples:
                if len(kept) == len(self.earlier):
                    write_text(self._journal, "".join(map(json_line, [header(), *map(vars, kept)])))
                    write_text(self.path, self._text(kept))
                    journal, file = (
                        stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
                        for path in (self._journal, self.path)
                    )
                journal.write(json_line(vars(sample)))
                file.write(self._text([sample], heading=not file.tell()))
                kept.append(sample)
        return in_order(kept)

    def close(self, samples: list[Sample]) -> None:
        """Write the rows in their final order."""
        if not samples:
            return
        if self.kind == ".parquet":
            dataset_of(list(map(self.row_of, samples))).to_parquet(content := io.BytesIO())
            write_bytes(self.path, content.getvalue())
        else:
            write_text(self.path, self._text(samples))
        self._journal.unlink(missing_ok=True)

    def _reopen(self) -> bool:
        """Whether the file is just what an interrupted run left. Either may have been cut in the middle of a line."""
        if not self._journal.is_file():
            return False
        try:
            header, *entries = map(json.loads, self._journal.read_bytes().split(b"\n")[:-1])
            self.header, self.earlier = header, [Sample(**entry) for entry in entries]
        except ValueError, TypeError:
            return False
        return (
            self._text(self.earlier).encode().replace(b"\r", b"").startswith(self.path.read_bytes().replace(b"\r", b""))
        )

    def _text(self, samples: list[Sample], heading: bool = True) -> str:
        if self.kind == ".parquet":
            return ""
        rows = [json.loads(json_line(self.row_of(sample))) for sample in samples if not sample.draft]
        if self.kind == ".jsonl":
            return "".join(map(json_line, rows))
        table, heading = io.StringIO(), heading and bool(rows)
        cells = chain([rows[0]] if heading else [], (row.values() for row in rows))
        csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
            map(_inert, row) for row in cells
        )
        return "\ufeff" * heading + table.getvalue()  # Excel needs the mark to read UTF-8.


def json_line(row: Fields) -> str:
    """A value that JSON lacks, such as a date from a Parquet file, becomes text."""
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def _inert(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from reading text as a formula."""
    cell = json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
