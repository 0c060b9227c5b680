"""Accepted samples per second against TVD, with the base model and a tuned policy as proposals."""

import time

import matplotlib.pyplot as plt
import torch
from common import kept, make_trainer, save_figure
from curves import CPU, GPU
from tasks import TASKS

from disco_trl import QRS
from disco_trl.ebm.tables import Table
from disco_trl.maths.importance import interval, mean


def run(setup, prompt, declared):
    trainer = make_trainer(
        setup["model"],
        [prompt],
        setup["budget"] // 4,
        max_completion_length=setup["tokens"],
        eos_token_id=[],
        **declared,
    )
    trainer.train()
    curves = {}
    for name, proposal in (("base model", None), ("tuned policy", trainer.policy)):
        start, draws = time.perf_counter(), setup["budget"] // (4 if proposal is None else 8)
        curve = QRS(trainer.target, proposal).diagnose([prompt], draws, seed=0)
        speed = draws / (time.perf_counter() - start)
        curves[name] = [[row["tvd"], speed * row["acceptance_rate"]] for row in curve]
    samples = trainer.sample(300, max_tvd=0.2, calibration_samples=2048, seed=0)
    result = {
        "curves": curves,
        "passing": min(row[name] for row in samples.features for name in declared["constraints"]),
    }
    result |= {key: samples.diagnostics[key] for key in ("acceptance_rate", "tvd")}
    if "moments" in declared:
        values = torch.tensor([row["female"] for row in samples.features])
        result["female, returned"] = "{:.3f} ({:.3f} to {:.3f})".format(values.mean(), *interval(mean(values), values))
    return result


def main():
    setup = GPU if torch.cuda.is_available() else CPU
    tasks = {"keyword": (setup["prompt"], setup["tasks"]["keyword"])}
    tasks["hybrid"] = "" if setup is GPU else "The doctor said", TASKS["hybrid"]
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    table = Table()
    for plot, (task, arguments) in zip(axes, tasks.items(), strict=True):
        result = kept(f"sampling-{setup['model']}-{task}", lambda arguments=arguments: run(setup, *arguments))
        for name, points in result.pop("curves").items():
            plot.plot(*zip(*points, strict=True), "o-", label=name)
        plot.set(title=task, xlabel="estimated TVD from the target", ylabel="accepted per second", yscale="log")
        plot.legend(frameon=False)
        table.append({"task": task, **result})
    save_figure(figure, "sampling")
    print(table)


if __name__ == "__main__":
    main()
