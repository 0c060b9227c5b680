"""Which files of a folder a run wrote. Only those are ever replaced or removed.

Each folder that we write in has a list of our files, with a digest of each. A file that is not on it is the user's.
"""

import filecmp
import json
import os
import re
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from ..ebm.saving import FILE_NAME, write_text
from ..lm.places import absolute, nearby

# `Trainer` uploads nothing whose name starts with an underscore.
LIST, ASIDE, DRAFT = "_files.json", "_earlier", "_saving-"
CARDS = ("README.md", "disco_card.md")

_FULL = ("config.json", "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "active_adapters.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
_POLICY = (*_FULL, *_ADAPTER, *_TOKENIZER, "generation_config.json", "training_args.bin", FILE_NAME)
# Loaders read these too, so they cannot lie beside a policy that they do not belong to.
_READ = (*_POLICY, "adapter_model.bin", "special_tokens_map.json", "added_tokens.json")
_STATE = (
    "disco_state_*",
    "trainer_state.json",
    "optimizer*",
    "optimizer*/*",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*",
)
_STATE_SHARDS = ("pytorch_model_fsdp*", "pytorch_model_fsdp*/*", "global_step*/*", "latest", "zero_to_fp32.py")
_REPORT = ("_report/run.json", "_report/report.html")
_FIGURES = ("figures/moments.png", "figures/curves.png", "figures/tradeoff.png")


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()}


def _json(file: Path) -> dict:
    try:
        data = json.loads(file.read_bytes())
    except OSError, ValueError:
        return {}
    return data if isinstance(data, dict) else {}


def _digest(file: Path) -> str:
    """Of its size and both ends, which is all of a file that someone would edit."""
    size, piece = file.stat().st_size, 16 << 20
    with file.open("rb") as stream:
        start = stream.read(piece)
        stream.seek(max(piece, size - piece))
        return sha256(b"%d " % size + start + stream.read()).hexdigest()[:32]


def _has_target(folder: Path) -> bool:
    return {"format_version", "base_model", "declaration"} <= _json(folder / FILE_NAME).keys()


def _unlisted_run(folder: Path) -> dict[Path, str]:
    """The list that a run of release 0.3 lacks, from its files' names and contents."""
    found = _matching(folder, _FIGURES) if (folder / _REPORT[0]).is_file() else set()
    doubtful: set[Path] = set()
    if _has_target(folder):
        found |= {card for card in _matching(folder, CARDS[:1]) if _is_generated(card)}
        base = str(_json(folder / FILE_NAME)["base_model"].get("name") or "")
        # That release could write an adapter, or a target alone, into its base's folder.
        is_base = base and absolute(folder) in (absolute(base), *nearby(base, folder / FILE_NAME)[:1])
        if (folder / "training_args.bin").is_file():
            in_base = is_base and (folder / _ADAPTER[0]).is_file()
            found |= _matching(folder, (*_ADAPTER, "training_args.bin") if in_base else _POLICY)
            named = (file.parent for file in folder.glob(f"*/{_ADAPTER[0]}"))
            found |= {file for part in named if {*os.listdir(part)} == {*_ADAPTER[:2]} for file in part.iterdir()}
        elif (folder / _FULL[0]).is_file() and not is_base:
            doubtful = _matching(folder, _POLICY)  # Probably a merged export. With no digest, it is never deleted.
    return dict.fromkeys(doubtful, "") | {file: _digest(file) for file in found if file.is_file()}


def _is_generated(card: Path) -> bool:
    """Whether it is our card, or PEFT's blank one."""
    text = card.read_text("utf-8", "replace").strip()
    if "tuned with `disco_trl` toward" in text:
        return text.endswith("ICML 2023.")
    blank = ModelCard.from_template(ModelCardData()).text.strip()
    return bool(re.fullmatch(r"---.*---\s+### Framework versions\s+- PEFT \S+", text.replace(blank, ""), re.S))


def _listed(folder: Path) -> dict[Path, str]:
    if (folder / LIST).is_file():
        # A list may come with a downloaded run, so it cannot name anything outside its folder.
        inside = {name: digest for name, digest in _json(folder / LIST).items() if ".." not in Path(name).parts}
        listed = {folder / name: digest for name, digest in inside.items() if not Path(name).is_absolute()}
    else:
        listed = _unlisted_run(folder)
    real = folder.resolve()
    return {file: digest for file, digest in listed.items() if file.is_file() and _is_within(file, real)}


def _is_within(file: Path, folder: Path) -> bool:
    return not file.is_symlink() and file.resolve().is_relative_to(folder)


def ours(folder: Path) -> set[Path]:
    """The files that are as we wrote them, checkpoints apart."""
    whole = {file for file, digest in _listed(folder).items() if _digest(file) == digest}
    by_name = _matching(folder, (*_REPORT, *[FILE_NAME] * _has_target(folder)))
    return whole | {file for file in by_name if not file.is_symlink()}


def _edited(folder: Path) -> set[Path]:
    """Files of a policy that were changed after we wrote them. They must make way for a new one, but are kept."""
    return (_listed(folder).keys() & _matching(folder, _READ)) - ours(folder)


def record(folder: Path, files: Iterable[Path], source: Path | None = None) -> None:
    """List these files as ours. With `source`, they are about to be moved in from there."""
    listed = {file.relative_to(folder).as_posix(): digest for file, digest in _listed(folder).items()}
    listed |= {file.relative_to(source or folder).as_posix(): _digest(file) for file in files}
    write_text(folder / LIST, json.dumps(listed, indent=1, sort_keys=True) + "\n")


def write(folder: str | Path, name: str, data: bytes) -> bool:
    """Write one of the run's files, unless the user has one of that name. Returns whether it was written."""
    folder, file = Path(folder), Path(folder, name)
    if os.path.lexists(file) and file not in ours(folder):
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    record(folder, [])
    draft = file.with_name(f"_{file.name}.part")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    record(folder, [file])
    return True


def write_card(folder: Path, text: str) -> None:
    if not write(folder, CARDS[0], text.encode()):
        where = f"is in {CARDS[1]}" if write(folder, CARDS[1], text.encode()) else "was not written"
        warnings.warn(f"{folder / CARDS[0]} is yours, or has your edits, so the model card {where}.", stacklevel=2)


def step_of(checkpoint: Path) -> int:
    """-1 for a folder that is not named like a checkpoint."""
    match = re.fullmatch(r"checkpoint-(\d+)", checkpoint.name)
    return int(match[1]) if match else -1


def checkpoints_in(folder: Path) -> list[Path]:
    """Ours, whole or not."""
    named = (path for path in folder.glob("checkpoint-*") if step_of(path) >= 0 and not path.is_symlink())
    return [path for path in named if _has_target(path) or _matching(path, ("disco_state_*", LIST))]


def checkpoint_files(checkpoint: Path) -> set[Path]:
    drafts = {file for file in checkpoint.glob(f"{DRAFT}*/**/*") if file.is_file()}
    return ours(checkpoint) | drafts | _matching(checkpoint, (*_POLICY, *_STATE, *_STATE_SHARDS, LIST))


def run_files(folder: Path) -> set[Path]:
    """Everything that the run in this folder left."""
    files = ours(folder) | _edited(folder)
    return files.union(*map(checkpoint_files, checkpoints_in(folder)))


def require_no_source(folder: Path, sources: Collection[str], leaving: Collection[Path]) -> None:
    """Refuse to save where a model that the run reads would be replaced, or is among the files `leaving`."""
    touched = {file.resolve() for file in (*leaving, *_matching(folder, _READ))}
    for source in (Path(source) for source in sources if source and Path(source).is_dir()):
        same = folder.exists() and source.samefile(folder)
        if same or touched & {file.resolve() for file in _matching(source, (*_FULL, *_ADAPTER))}:
            raise FileExistsError(
                f"Saving in {folder} would replace the model in {source}, which this run starts from. "
                "Choose another folder."
            )


def require_free(folder: Path, draft: Path) -> None:
    """Refuse if the user's files are in the way of a policy. An exact copy of one in `draft` is not."""
    written = {folder / file.relative_to(draft): file for file in draft.rglob("*") if file.is_file()}
    present = _matching(folder, _READ) | {file for file in written if os.path.lexists(file)}
    theirs = [
        file
        for file in present - ours(folder) - _edited(folder)
        if not (file in written and file.is_file() and filecmp.cmp(file, written[file], shallow=False))
    ]
    _refuse(folder, theirs, "saving a policy there would replace them, or load them as its own")


def require_no_other_checkpoints(folder: Path, after: int, rotates: bool) -> None:
    """`Trainer` writes into any `checkpoint-N`, and under `save_total_limit` deletes any `checkpoint-*`."""
    others = {path for path in folder.glob("checkpoint-*") if path.is_dir()} - set(checkpoints_in(folder))
    theirs = [path for path in others if rotates or (step_of(path) > after and _matching(path, (*_READ, *_STATE)))]
    _refuse(folder, theirs, "training there could replace or delete them, or resume from them")


def _refuse(folder: Path, files: list[Path], reason: str) -> None:
    if files:
        names = ", ".join(sorted(str(file.relative_to(folder)) for file in files))
        raise FileExistsError(
            f"{folder} holds files that are not known to be a run's ({names}), and {reason}. "
            "Move them, or choose another folder."
        )


def clear(folder: Path, files: Collection[Path], delete: bool) -> None:
    """Take a run's files out of the way: for good if `delete`, and otherwise into a new folder under `_earlier`."""
    if not files:
        return
    record(folder, [])  # What remains can no longer be known by the files around it.
    kept = set(files) & _edited(folder) if delete else set(files)
    aside = next(path for number in count(1) if not (path := folder / ASIDE / str(number)).exists())
    # A checkpoint stops counting as complete before it loses anything else.
    for file in sorted(files, key=lambda file: (file.name != "trainer_state.json", "disco_state" in file.name)):
        if file in kept:
            (moved := aside / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(moved)
        else:
            file.unlink()
    for parent in sorted({parent for file in files for parent in file.relative_to(folder).parents[:-1]}, reverse=True):
        with suppress(OSError):  # It holds a file of the user's.
            (folder / parent).rmdir()
    record(folder, [])
    if kept:
        warnings.warn(f"Files of an earlier run in {folder} were moved to {aside}.", stacklevel=2)


def install(draft: Path, folder: Path) -> None:
    """Move a new policy in. What is left of the last one would be loaded in its place, so it goes."""
    new = {folder / file.relative_to(draft): file for file in draft.rglob("*") if file.is_file()}
    mine = ours(folder)
    old = {file for file in mine if file in _matching(folder, _POLICY) or file.name in _ADAPTER}
    was_full, is_full = (folder / _FULL[0] in files for files in (old, new))
    # An adapter and its merged export are two results, so one does not delete the other.
    other_kind = was_full != is_full and old - {folder / FILE_NAME}
    clear(folder, _edited(folder) | (old if other_kind else set()), delete=False)
    new = {place: file for place, file in new.items() if place in mine or not place.exists()}
    record(folder, new.values(), draft)
    for place, file in sorted(new.items(), key=lambda pair: pair[0].name == FILE_NAME):
        place.parent.mkdir(parents=True, exist_ok=True)
        file.replace(place)
    clear(folder, [file for file in old - new.keys() if file.exists()], delete=True)
