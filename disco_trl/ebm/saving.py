"""`target.json`: versioned plain data. Loading it runs no code."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import AutoTokenizer
from transformers.utils import cached_file

from ..kinds import Fields, Record, ScorerSpec
from ..lm.identity import check_identity, identify
from ..lm.kinds import ModelSource, TokenizerSource
from ..lm.loading import load_base, load_model
from ..scorers.base import to_dict
from ..served import Served
from .fit import FitReport
from .goals import plain
from .scorer_places import relocated

if TYPE_CHECKING:
    from .target import Target

logger = logging.getLogger(__name__)

FILE_NAME, FORMAT_VERSION = "target.json", 2
_MAX_BYTES = 256 << 20
# A missing setting would take its default, and silently give another target.
_REQUIRED = {
    "base_model": "name revision quantization float32 fingerprint",
    "declaration": "features moments constraints moments_by reward_funcs reward_weights beta temperature "
    "max_completion_length eos_token_id max_prompt_length chat_template_kwargs",
}


def declared(target: Target) -> Record:
    """The arguments that rebuild the target. A scorer that would run code is None."""
    lm, declaration = target.reference, target.declaration
    return {
        "features": {name: to_dict(scorer) for name, scorer in declaration.features.items()},
        "moments": {name: plain(goal) for name, goal in declaration.goals.items()},
        **({"moment_columns": declaration.moment_columns} if declaration.moment_columns else {}),
        "constraints": declaration.constraints,
        "moments_by": declaration.moments_by,
        "reward_funcs": {name: to_dict(scorer) for name, scorer in declaration.rewards.items()},
        "reward_weights": declaration.reward_weights,
        "beta": target.beta,
        **({"skip_none_rewards": True} if target.skip_none_rewards else {}),
        "temperature": lm.temperature,
        "max_completion_length": lm.max_new_tokens,
        "eos_token_id": list(lm.stop_ids),
        "max_prompt_length": lm.max_prompt_length,
        "chat_template_kwargs": lm.chat_template_kwargs,
    }


def save(target: Target, folder: Path) -> None:
    _check_replaceable(target, folder)
    record = {
        "format_version": FORMAT_VERSION,
        "base_model": identify(target.reference),
        "declaration": declared(target),
        "reads_as_format_1": target.reference.reading.format_1,
        **target.report.to_plain(),
    }
    write_text(folder / FILE_NAME, json.dumps(record, indent=1, ensure_ascii=False) + "\n")


def _check_replaceable(target: Target, folder: Path) -> None:
    file = folder / FILE_NAME
    if not file.exists():
        return
    try:
        record = read(file)
    except (ValueError, NotImplementedError) as error:
        raise FileExistsError(f"{error} So it is not replaced. Delete it, or choose another folder.") from error
    if (folder / "training_args.bin").exists():
        same_text = target.reference.reading.format_1 == record["reads_as_format_1"]
        if difference := _difference(target, record, folder) or (not same_text and "its scorers read other text"):
            raise FileExistsError(
                f"{folder} holds a policy that was trained toward another target: {difference}. Choose another folder."
            )


def _difference(target: Target, record: Fields, folder: str | Path) -> str | None:
    """The first way in which the saved declaration is not this target's."""
    now = declared(target)
    then = relocated(record, folder, now)
    changed = (key for key in [*now, "moment_columns"] if json.dumps(now.get(key)) != json.dumps(then.get(key)))
    return next((f"its {key} was {then.get(key)}, and is now {now.get(key)}" for key in changed), None)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """A failed write leaves any earlier file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"_{path.name}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(source: str | Path, **hub_kwargs: object) -> Record:
    path = Path(source if Path(source).is_file() else cached_file(str(source), FILE_NAME, **hub_kwargs) or "")
    if not path.is_file():
        raise FileNotFoundError(f"{source} has no {FILE_NAME}.")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit for a saved target, {_MAX_BYTES >> 20} MiB.")
    try:
        record = json.loads(path.read_bytes())
        version = record["format_version"]
        if version > FORMAT_VERSION:
            raise NotImplementedError(
                f"{path} has format {version}, but this release reads up to {FORMAT_VERSION}. Upgrade disco_trl."
            )
        if version == 1:
            record["reads_as_format_1"] = True
        if not isinstance(record["reads_as_format_1"], bool):
            raise TypeError("reads_as_format_1 is not true or false")
        for part, keys in _REQUIRED.items():
            if missing := set(keys.split()) - record[part].keys():
                raise KeyError(*sorted(missing))
        record["report"] = FitReport.from_plain(record)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or is not a saved target ({type(error).__name__}: {error}).") from error
    return record


def restore_fit(target: Target, record: Fields) -> None:
    check_identity(target.reference, record["base_model"])
    target.report = record["report"]
    target.reference.reading.format_1 = record["reads_as_format_1"]
    if record["reads_as_format_1"]:
        logger.warning(
            "This target was made by disco_trl 0.3 or earlier, and keeps its meaning: scorers read each completion "
            "apart from its prompt and without special tokens, and a dataset's tools are unused. To change that, "
            "declare and fit it anew."
        )


def restore_same(target: Target, folder: str | Path) -> None:
    """Take the fit of the run in `folder`, or refuse if that run had another target."""
    record, reading = read(folder), target.reference.reading
    with ExitStack() as undo:
        if reading.format_1 != record["reads_as_format_1"]:
            undo.callback(setattr, reading, "format_1", reading.format_1)
            undo.callback(setattr, target, "declaration", target.declaration)
            reading.format_1 = record["reads_as_format_1"]
            if target.corpus is not None:
                target.match_corpus()
        if difference := _difference(target, record, folder):
            raise ValueError(
                f"{folder} was trained toward another target: {difference}. Restore that, or use another output_dir."
            )
        restore_fit(target, record)
        undo.pop_all()


def load(
    cls: type[Target],
    source: str | Path,
    model: ModelSource,
    tokenizer: TokenizerSource,
    scorers: Mapping[str, ScorerSpec],
    hub_kwargs: Fields,
    init_kwargs: Fields | None = None,
) -> Target:
    record = read(source, **hub_kwargs)
    run = Path(source).parent if Path(source).is_file() else source
    arguments = relocated(record, run)
    saved = [*arguments["features"].items(), *arguments["reward_funcs"].items()]
    if missing := [name for name, scorer in saved if scorer is None and name not in scorers]:
        example = ", ".join(f"{name!r}: ..." for name in missing)
        raise ValueError(f"Scorers that run code are not saved. Pass {missing} again: scorers={{{example}}}.")
    if unknown := scorers.keys() - dict(saved).keys():
        raise ValueError(f"The saved target has no scorers named {sorted(unknown)}. It has {list(dict(saved))}.")
    for role in ("features", "reward_funcs"):
        arguments[role] = {name: scorers.get(name, scorer) for name, scorer in arguments[role].items()}
    if record["base_model"].get("served", False) != isinstance(model, Served):
        name = record["base_model"]["name"]
        if isinstance(model, Served):
            raise ValueError(f"The target was made for the weights of {name!r}, and a Served model has none to check.")
        raise ValueError(f"A saved target holds no server's address. Pass model=Served(base_url, {name!r}).")
    if model is None:
        model = load_base(record, source, hub_kwargs, init_kwargs)
    elif not isinstance(model, Served):
        model = load_model(model, init_kwargs, frozen=True)
    optional = {**hub_kwargs, "_raise_exceptions_for_missing_entries": False}
    if tokenizer is None and cached_file(str(run), "tokenizer_config.json", **optional):
        tokenizer = AutoTokenizer.from_pretrained(run, **{"trust_remote_code": False, **hub_kwargs})
    target = cls(model, tokenizer, **arguments)
    restore_fit(target, record)
    return target
