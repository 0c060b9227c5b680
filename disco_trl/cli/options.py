"""The options of every command, from flags and a YAML file."""

import os
import re
from argparse import Action
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TextIO

import yaml
from trl import ModelConfig, TrlParser

from ..scorers.base import suggestion
from ..training.config import GDCConfig, option
from .files import read_text

_MAX_BYTES, _MAX_NODES = 4 << 20, 500_000


@dataclass
class JobArguments:
    dataset_name: str | None = option(None, "Prompts: a Hub name, a saved dataset, or a file.")
    dataset_config: str | None = option(None, "The Hub dataset's configuration.")
    dataset_train_split: str = option("train", "The split to read.")
    dataset_streaming: bool = option(False, "Stream a Hub dataset.")
    eval_dataset_name: str | None = option(None, "Prompts for evaluation, audits and sampling. Unset: the same.")
    prompts: list[str] | None = option(None, "Prompts, given directly.")
    prompt_column: str = option("prompt", "The column that holds the prompts.")
    corpus: str | None = option(None, "A source of texts, whose feature means become the moments.")
    reward_funcs: list[str] | None = option(None, "Rewards: model names, module:function, or in YAML, scorers.")
    base_url: str | None = option(None, "audit, sample: an OpenAI-compatible server that holds model_name_or_path.")
    api_key_env: str | None = option(None, "The environment variable that holds that server's key.")
    concurrency: int = option(16, "The most requests to that server at once.")
    json: bool = option(False, "Print results as JSON.")
    dry_run: bool = option(False, "train: stop after the fit and the estimate of the time.")
    overwrite: bool = option(False, "train: replace the run in output_dir. sample: replace its file or dataset.")
    models: list[str] | None = option(None, "audit: the models to compare. Unset: the base and the tuned one.")
    rare: list[str] | None = option(None, "audit: binary features whose probability is too small for plain samples.")
    instructions: list[str] | None = option(None, "Prompts that ask for a rare behaviour, to draw with.")
    check: bool = option(False, "audit: exit with status 1 unless the last model meets every goal.")
    tolerance: float | None = option(
        None, "How far from a goal its whole 95 percent interval may be. Unset: a tenth of the feature's deviation."
    )
    max_eval_samples: int | None = option(
        None, "The most samples for a verdict. Unset: 16 times eval_samples, or 4 times for each group."
    )
    num_completions: int = option(8, "sample: completions per prompt.")
    method: str = option("auto", "sample: auto picks the cheaper of qrs and smc.", choices=["auto", "qrs", "smc"])
    acceptance_rate: float | None = option(None, "sample: the share of the proposal's samples to keep.")
    max_tvd: float | None = option(None, "sample: the largest total variation distance from the target.")
    max_samples: int | None = option(None, "sample: the most draws per prompt. Unset: 2,000 for each completion.")
    quota: bool = option(False, "sample: give each label exactly its share of the rows.")
    unique: bool = option(False, "sample: repeat no completion.")
    output_file: str | None = option(None, "sample: a .jsonl, .csv or .parquet file. Unset: standard output.")
    hub_dataset_id: str | None = option(None, "sample: also push the rows, with a card, to this dataset on the Hub.")

    def __post_init__(self) -> None:
        if self.tolerance is not None and not self.tolerance >= 0:
            raise ValueError(f"tolerance={self.tolerance} must be at least 0.")


@dataclass
class ModelArguments(ModelConfig):
    """TRL's, with LoRA on every linear layer by default."""

    dtype: str | None = option(
        None,
        "The weights' precision. Unset: float32, but on a GPU a half-precision checkpoint stays so under LoRA.",
        choices=["auto", "bfloat16", "float16", "float32"],
    )
    use_peft: bool = option(True, "Tune a LoRA adapter instead of all weights.")
    lora_target_modules: list[str] | None = field(
        default_factory=lambda: ["all-linear"], metadata={"help": "The layers that get LoRA."}
    )


@dataclass
class Options:
    job: JobArguments
    config: GDCConfig
    model: ModelArguments
    results: TextIO

    def files(self) -> list[Path]:
        """The files that the job reads. Word lists are named only until the scorers are built."""
        job, found = self.job, []
        pending: list = [job.dataset_name, job.eval_dataset_name, job.corpus, job.reward_funcs]
        pending += [self.config.features, self.config.constraints, self.config.moments]
        while pending:
            node = pending.pop()
            pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
            if isinstance(node, str) and os.path.isfile(path := os.path.expanduser(node)):
                found.append(Path(path))
        return found


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parser() -> TrlParser:
    return _Parser((JobArguments, GDCConfig, ModelArguments), prog="disco-trl", allow_abbrev=False)


def parse(arguments: list[str], results: TextIO) -> Options:
    reader = parser()
    reader.add_argument("--config", dest="config_file")
    actions = {action.dest: action for action in reversed(reader._actions)}
    given, unknown = reader.parse_known_args(arguments)
    for flag in unknown[:1]:
        flag = flag.partition("=")[0]  # Its value may be a key.
        raise ValueError(f"{flag} is not an option. {suggestion(flag.lstrip('-'), actions)}")
    if given.config_file is not None:
        values = _read_yaml(Path(given.config_file))
        for key, value in values.items():
            if key not in actions:
                raise ValueError(
                    f"{given.config_file}: {key!r} is not an option. {suggestion(str(key).lower(), actions)}"
                )
            values[key] = _typed(key, value, actions[key])
        reader.set_defaults_with_config(**{key: value for key, value in values.items() if value is not None})
    job, config, model, _ = reader.parse_args_into_dataclasses(arguments, look_for_args_file=False)
    return Options(job, config, model, results)


def _typed(key: str, value: object, action: Action) -> object:
    """argparse checks a default only if it is a string, so scalars go in as flags would."""
    if value is None or key in GDCConfig._VALID_DICT_FIELDS:
        return value
    if action.nargs == "+":
        return value if isinstance(value, list) else [value]
    if isinstance(value, list | dict):
        raise ValueError(f"{key} takes one value, not {value!r}.")
    return str(int(value) if action.type is int and isinstance(value, float) and value.is_integer() else value)


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads YAML 1.2's scalars: `no` is a word, and `1e-4` is a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise ValueError(f"{key.value!r} is given twice, the second time on line {key.start_mark.line + 1}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if tag.endswith((":bool", ":timestamp")) and value.lower() not in ("true", "false"):
                return "tag:yaml.org,2002:str"
            if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
                return "tag:yaml.org,2002:float"
        return tag


def _read_yaml(path: Path) -> dict:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(
            f"{path} is over the {_MAX_BYTES >> 20} MiB limit for a config. Move lists into their own files."
        )
    try:
        values = yaml.load(read_text(path), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid config: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold `option: value` lines.")
    # Aliases can make a small file unfold without end.
    pending: list = [values]
    for _ in range(_MAX_NODES):
        if not pending:
            return values
        node = pending.pop()
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        if len(pending) > _MAX_NODES:
            break
    raise ValueError(f"{path} unfolds to over {_MAX_NODES} values.")
