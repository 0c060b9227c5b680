"""`disco-trl audit`."""

import sys

from ..ebm.tables import Table
from ..kinds import Record
from ..measuring.audit import audit as audit_models
from ..measuring.verdicts import overall
from . import declared
from .options import Options
from .shared import DECLARED, declared_target, emit, is_trained


def audit(options: Options) -> int:
    job, config = options.job, options.config
    rewards, prompts = declared.resolve(options), declared.prompts(options, evaluation=True)
    if job.check and not (config.moments or config.moment_columns or config.constraints):
        raise ValueError("check needs a moment or a constraint to check.")
    trained = is_trained(options)
    names = job.models or [options.model.model_name_or_path, *[config.output_dir] * trained]
    settings: Record = {name: getattr(config, name) for name in DECLARED} | {"reward_funcs": rewards}
    settings["group_by"] = settings.pop("moments_by")
    if trained and not job.models:
        settings = {"target": declared_target(options, rewards)}
        if not config.moment_columns:
            settings["target"].cover(prompts, config.fit_samples, config.max_fit_samples, config.seed)
    table = Table()
    for name in names:
        models = {name: declared.model(options, name)}
        shared: Record = {"num_samples": config.eval_samples, "tolerance": job.tolerance, "seed": config.seed}
        shared |= {"max_samples": job.max_eval_samples, "max_pass_k": config.max_pass_k}
        shared["rare"] = dict.fromkeys(job.rare or (), declared.proposal(options))
        table += audit_models(models, prompts=prompts, **shared, **settings)
    verdict = overall(row.get("verdict") for row in table if row["model"] == names[-1])
    emit(options, {"audit": table, **({"verdict": verdict} if verdict else {})})
    if verdict == "inconclusive":
        print("The samples do not decide every goal. Raise --max_eval_samples or --tolerance.", file=sys.stderr)
    return int(job.check and verdict != "met")
