"""The `disco-trl` command. Nothing heavy is imported until there is work to do, so that help is instant."""

import sys
from contextlib import redirect_stdout
from importlib import import_module
from io import TextIOWrapper

COMMANDS = {
    "audit": "Measure the features on the model, and on the tuned policy if output_dir holds one.",
    "train": "Fit the target, tune the model toward it, and write the policy and a report.",
    "sample": "Draw completions from the target, with the tuned policy as proposal if there is one.",
    "report": "Write the HTML report of the run in output_dir again.",
}

_HELP = """usage: disco-trl {audit,train,sample,report} [--config FILE.yaml] [--option VALUE ...]

%s

One YAML file serves every command. Its keys are the options' names, and flags override it.

  --model_name_or_path NAME   the base model
  --output_dir FOLDER         where the run is, or goes
  --dataset_name SOURCE       prompts: a Hub name, a saved dataset, or a txt, CSV, TSV, JSON, JSONL or Parquet file
  --prompts TEXT ...          prompts, given directly
  --features JSON             scorers by name, such as '{"she": {"type": "keywords", "words": ["she"]}}'
  --moments JSON              the wanted means, such as '{"she": 0.5}'
  --constraints NAME ...      features that must always hold
  --base_url URL              an OpenAI-compatible server that holds the model, for audit and sample
  --json                      print results as JSON
  audit:  --check             exit with status 1 unless every goal is shown to be within --tolerance
  train:  --dry_run           stop after the fit and the estimate of the time
          --resume_from_checkpoint last
  sample: --num_completions N, --acceptance_rate RATE or --max_tvd TVD, --output_file FILE.jsonl, .csv or .parquet
          --quota for exact counts of each label, --unique for no repeats, --hub_dataset_id NAME to push the rows
          the same command goes on with an interrupted file; --overwrite replaces one

  --help-all                  every option, with those of TRL and transformers (slower)
"""


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 on success, 1 if `audit --check` or a data set falls short, 2 on bad input and 130 if interrupted."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments):
        print(_HELP % "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items()))
        return 0 if arguments else 2
    results = sys.stdout
    if isinstance(results, TextIOWrapper):
        results.reconfigure(encoding="utf-8")
    try:
        if arguments[0] not in COMMANDS and "--help-all" not in arguments:
            raise ValueError(f"{arguments[0]!r} is not a command. Use one of: {', '.join(COMMANDS)}.")
        # Libraries print their progress to standard output, which is for results alone.
        with redirect_stdout(sys.stderr):
            from . import options

            if "--help-all" in arguments:
                options.parser().print_help(results)
                return 0
            return getattr(import_module(f".{arguments[0]}", __name__), arguments[0])(
                options.parse(arguments[1:], results)
            )
    except (ValueError, TypeError, OSError, ImportError, NotImplementedError, FloatingPointError) as error:
        print(f"disco-trl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
