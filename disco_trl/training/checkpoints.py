"""What a checkpoint holds beyond `Trainer`'s own files, and how a finished one is told from an interrupted one."""

import json
import re
from pathlib import Path

import torch

from ..ebm import saving
from ..ebm.target import Target
from ..state import Stateful
from .formats import FORMAT_VERSION, upgraded


def is_complete(folder: Path) -> bool:
    """`Trainer` writes its state last, so a whole one shows that every file before it was written."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except OSError, ValueError:
        return False
    return True


def latest(output_dir: str) -> str:
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(folders, key=lambda path: -int(path.name.split("-")[1])):
        if is_complete(folder):
            return str(folder)
    raise ValueError(f"There is no complete checkpoint in {output_dir} to resume from.")


def _state_file(folder: Path, rank: int) -> Path:
    return folder / f"disco_state_{rank}.pt"


def disown(folder: Path) -> None:
    """An earlier run's state, in a folder of the same name, would vouch for this run's files."""
    for file in (folder / "trainer_state.json", *folder.glob("disco_state_*.pt")):
        file.unlink(missing_ok=True)


def save(folder: Path, state: Stateful, rank: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"format_version": FORMAT_VERSION, "state": state.state_dict()}, _state_file(folder, rank))


def load(folder: Path, state: Stateful, target: Target, rank: int) -> None:
    """Restore the fit and the training state, or refuse a checkpoint of another target."""
    if not is_complete(folder):
        raise ValueError(f"{folder} is not a complete checkpoint. resume_from_checkpoint=True finds the last that is.")
    if not _state_file(folder, 0).exists():
        raise ValueError(f"{folder} holds only a model, as with save_only_model, so the run cannot be resumed from it.")
    saving.restore_same(target, folder)
    file = _state_file(folder, rank)
    stored = torch.load(file if file.exists() else _state_file(folder, 0), map_location="cpu", weights_only=True)
    if stored["format_version"] > FORMAT_VERSION:
        raise NotImplementedError(f"{folder} has format {stored['format_version']}. Upgrade disco_trl to resume it.")
    state.load_state_dict(upgraded(stored["state"], stored["format_version"]))
