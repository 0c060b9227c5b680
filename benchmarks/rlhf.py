"""Wall time to the final E[r] − β·KL of TRL 1.12's PPO, with the same model, LoRA, SST-2 reward, β and prompts.

Both policies are judged by the same code on fresh samples. PPO gets the best of its settings. Our schedule ends with
the run, so each of our budgets is a run of its own.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from reviews import SST2, openings  # noqa: E402

BETA = 0.5


def train(options):
    """One run, which saves its adapter and prints its log."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    # Processor seconds on a CPU, so that runs can share a machine.
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    kind, rate, epochs, samples = options.only.split(":")
    torch.manual_seed(0)
    arguments = {
        "model": AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        "processing_class": AutoTokenizer.from_pretrained(options.model, padding_side="left"),
        "train_dataset": Dataset.from_dict({"prompt": openings()}),
        "peft_config": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    }
    shared = {"output_dir": folder(options.only), "per_device_train_batch_size": options.batch, "save_strategy": "no"}
    shared |= {
        "disable_tqdm": True,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "gradient_checkpointing": False,
    }
    if kind == "ppo":
        from ppo_peer import ppo_trainer

        device = "cpu" if shared["use_cpu"] else "cuda"
        judge, reader = (
            AutoModelForSequenceClassification.from_pretrained(SST2).to(device),
            AutoTokenizer.from_pretrained(SST2),
        )

        def reward(texts):
            return judge(**reader(texts, padding=True, return_tensors="pt").to(device)).logits[:, 1].tolist()

        tuned = {"learning_rate": float(rate), "num_ppo_epochs": int(epochs)}
        trainer = ppo_trainer(arguments, reward, options.tokens, BETA, int(samples), None, **tuned, **shared)
    else:
        from disco_trl import DistributionalTrainer, GDCConfig

        config = GDCConfig(
            **shared,
            **sampling(options),
            divergence=None if rate == "auto" else rate,
            max_steps=int(samples) // options.batch,
        )
        trainer = DistributionalTrainer(config, reward_funcs=sentiment(), **arguments)
    start = clock()
    trainer.train()
    seconds = clock() - start
    trainer.save_model(shared["output_dir"])
    keys = ("objective/kl", "objective/scores") if kind == "ppo" else ("kl_pi_a", "reward")
    curve = [[entry[key] for key in keys] for entry in trainer.state.log_history if keys[0] in entry]
    peak = (
        torch.cuda.max_memory_allocated()
        if torch.cuda.is_available()
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    print("\n" + json.dumps({"seconds": seconds, "peak GiB": peak / 2**30, "curve": curve}))


def folder(run):
    return f"runs/rlhf/{run.replace(':', '_')}"


def sampling(options):
    return {"max_completion_length": options.tokens, "eos_token_id": [], "beta": BETA}


def sentiment():
    from disco_trl import scorers

    return scorers.Classifier(SST2, "POSITIVE", with_prompt=True, logit=True)


def run_and_judge(run, options):
    from disco_trl import Target
    from disco_trl.ebm.drawing import draw
    from disco_trl.ebm.proposal import as_sampler
    from disco_trl.ebm.records import total
    from disco_trl.maths.importance import mean

    environment = (
        os.environ | ({"PYTHONPATH": options.ppo} if run.startswith("ppo") else {}) | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    )
    done = subprocess.run(
        [sys.executable, *sys.argv, "--only", run], env=environment, stdout=subprocess.PIPE, check=True
    )
    target = Target(options.model, reward_funcs=sentiment(), **sampling(options))
    batch = draw(target, target.reference.encode(openings()) * 4, as_sampler(folder(run), target.reference), "judge")
    reward, kl = target.reward(batch), total(batch.log_q) - total(batch.log_a)
    objective = mean(reward - BETA * kl)
    judged = {
        "objective": objective.value,
        "stderr": objective.stderr,
        "reward": float(reward.mean()),
        "kl": float(kl.mean()),
    }
    return {"run": run, **judged, **json.loads(done.stdout.splitlines()[-1])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ppo", required=True, help="From: pip install --no-deps --target FOLDER trl==1.12.0")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--samples", type=int, default=1024)
    parser.add_argument("--settings", nargs="+", default=["1e-4:1"], help="PPO's, as RATE:EPOCHS.")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return train(options)

    import matplotlib.pyplot as plt
    import numpy as np
    from common import kept, save_figure

    from disco_trl.ebm.tables import Table

    runs = [f"ppo:{setting}:{options.samples}" for setting in options.settings]
    runs += [f"disco_trl:auto:1:{options.samples * quarters // 4}" for quarters in (3, 4)]
    runs.append(f"disco_trl:js:1:{options.samples}")
    name = f"rlhf-{options.model}-{options.tokens}"
    results = [kept(f"{name}-{run}", lambda run=run: run_and_judge(run, options)) for run in runs]
    print(Table({key: value for key, value in result.items() if key != "curve"} for result in results))
    figure, plot = plt.subplots(figsize=(6, 4), layout="constrained")
    for result in results:
        kl, reward = np.array([part.mean(0) for part in np.array_split(np.array(result["curve"]), 8)]).T
        plot.plot(
            kl,
            reward,
            "o--" if result["run"].startswith("ppo") else "o-",
            label=f"{result['run']}, {result['seconds']:.0f} s",
        )
    plot.set(xlabel="KL(π‖a), nats", ylabel="mean reward")
    plot.legend(frameon=False, fontsize=8, title="trainer:rate or divergence:passes:samples", title_fontsize=8)
    save_figure(figure, "rlhf")


if __name__ == "__main__":
    main()
