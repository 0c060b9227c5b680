"""Save so that a full disk is named, and costs nothing that was saved before."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from .folders import DRAFT


def require_room(folder: str | Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(
            errno.ENOSPC,
            f"Saving to {folder} needs {needed / 2**20:,.1f} MiB or more, but its disk has {free / 2**20:,.1f} MiB. "
            "Earlier saves are whole. Free some space, or save elsewhere.",
        )


@contextmanager
def naming_a_full_disk(folder: str | Path) -> Iterator[None]:
    """`torch.save` reports one as an unexpected position in its archive."""
    try:
        yield
    except Exception:
        require_room(folder, 1 << 20)
        raise


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder on the same disk, so that nothing in `folder` is replaced until all of a save is written."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=DRAFT, dir=folder) as draft, naming_a_full_disk(folder):
        yield Path(draft)
