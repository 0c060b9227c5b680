"""The divergences side by side on one target, with a plot of reward against diversity."""

import copy
import math
from pathlib import Path

import matplotlib.pyplot as plt
from common import configure, lora
from datasets import Dataset

from disco_trl import DistributionalTrainer, Table, scorers

GOOD = scorers.Keywords("good great best love happy nice fun better glad beautiful amazing perfect".split(), count=True)
BAD = scorers.Keywords("bad worst hate sad terrible wrong dead sick afraid angry worse pain".split(), count=True)
tone = scorers.lift(lambda text: math.tanh((GOOD.score_text(text) - BAD.score_text(text)) / 2))

model, config = configure(
    "EleutherAI/pythia-14m",
    output_dir="runs/divergences",
    beta=1 / 8,
    max_completion_length=8,
    max_steps=64,
    disable_tqdm=True,
)
rows = Table()
for divergence in ("kl", "chi2", 0.5, "js", "tv", "reverse_kl"):
    own = copy.deepcopy(config)
    own.divergence = divergence
    prompts = Dataset.from_dict({"prompt": ["When I got home,"]})
    trainer = DistributionalTrainer(own, model=model, train_dataset=prompts, peft_config=lora(), reward_funcs=tone)
    trainer.train()
    metrics = trainer.evaluate()
    names = ("reward", "reward_se", "distinct_2", "distinct_2_se", "kl_p_pi", "kl_p_pi_se", "kl_pi_a")
    rows.append({"divergence": str(divergence)} | {name: metrics[f"eval_{name}"] for name in names})
    rows[-1]["objective"] = rows[-1]["reward"] - config.beta * rows[-1]["kl_pi_a"]
print(rows)

figure, plot = plt.subplots(figsize=(5.5, 3.8), layout="constrained")
for row in rows:
    plot.errorbar(
        row["distinct_2"], row["reward"], row["reward_se"], row["distinct_2_se"], "o", label=row["divergence"]
    )
plot.set(xlabel="distinct-2", ylabel="mean reward")
plot.legend(frameon=False)
figure.savefig(Path(config.output_dir, "divergences.png"), dpi=110)
