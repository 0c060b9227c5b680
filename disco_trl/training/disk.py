"""Save so that a full disk is named, and costs nothing that was saved before."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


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
def staged(folder: str | Path) -> Iterator[str]:
    """A folder to write in. Its files replace those of `folder` only once all are written."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    # `Trainer` uploads nothing whose name starts with an underscore.
    with TemporaryDirectory(prefix="_saving-", dir=folder) as draft, naming_a_full_disk(folder):
        yield draft
        files = [path.relative_to(draft) for path in Path(draft).rglob("*") if path.is_file()]
        for file in files:
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            Path(draft, file).replace(Path(folder, file))
        # An earlier model's shards would be loaded in place of this one's.
        if any(file.match("model*.safetensors") for file in files):
            for pattern in ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"):
                for stale in set(Path(folder).glob(pattern)) - {Path(folder, file) for file in files}:
                    stale.unlink()
