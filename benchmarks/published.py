"""The six rows of Khalifa et al. (2021), on a stock model with a biography prompt and our own topic lists."""

import argparse

import torch
from common import DISTILGPT2, PYTHIA, kept, make_trainer, write_table
from pools import TargetSamples, base_pool
from tasks import FEMALE

from disco_trl import scorers

TOPICS = {
    "art": "art arts artist painter painting music musician singer song songs album band film films movie actor "
    "actress writer author book books novel poet poetry theatre theater dance",
    "science": "science scientist scientific research researcher physics chemistry biology mathematics medicine "
    "medical engineer engineering professor university college study studies studied theory laboratory",
    "business": "business businessman company companies firm bank industry market marketing sales manager management "
    "director executive ceo president founder owner money job work worked working career",
    "sports": "sport sports football soccer baseball basketball hockey tennis golf cricket player players team teams "
    "coach league club game games season championship athlete play played playing",
}
FEATURES = {"female": FEMALE, **{topic: scorers.Keywords(words.split()) for topic, words in TOPICS.items()}}
ROWS = {
    1: {"female": 0.5},
    2: {"art": 0.4, "science": 0.4, "business": 0.1, "sports": 0.1},
    **{row: {"female": 0.5, topic: 1} for row, topic in enumerate(("sports", "art", "business", "science"), 3)},
}
PROMPT = "Biography\n\nAlex Morgan was born in 1970. After school,"
# A row is run again with one setting off, to show what that setting costs.
WITHOUT = {2: {"match_moments": False}, 5: {"constraint_rate": None}}


def run(options, moments, off):
    trainer = make_trainer(
        options.model,
        [PROMPT],
        options.samples,
        features={name: FEATURES[name] for name in moments},
        moments=moments,
        max_completion_length=options.tokens,
        eos_token_id=[],
        eval_samples=options.eval_samples,
        num_completions_to_print=0,
        **{"constraint_rate": 0.96 if 1 in moments.values() else None, **off},
    )
    pool = base_pool(trainer.target, [PROMPT], options.pool)
    trainer.train()
    truth, metrics = TargetSamples(trainer.target, pool), trainer.evaluate()
    return {
        "before": dict(zip(moments, pool.features.mean(0).tolist(), strict=True)),
        "after": {name: metrics[f"eval_moment/{name}"] for name in moments},
        "samples": options.samples + trainer.fit_samples_drawn,
        "kl_p_a": truth.kl_p_a,
        "kl_p_pi": truth.kl(trainer.policy),
        "kl_pi_a": metrics["eval_kl_pi_a"],
        "pool_ess": truth.ess,
        **dict(zip(("distinct_2_p", "distinct_2_pi"), truth.distinct_2(trainer.evaluation.samples), strict=True)),
    }


def line(options, row, off):
    name = "-".join(["published", options.model, str(options.samples), str(row), *off])
    result = kept(name, lambda: run(options, ROWS[row], off))
    shares = {"Desired": ROWS[row], "Before": result["before"], "After": result["after"]}
    percent = {key: ", ".join(f"{100 * value:.1f}" for value in values.values()) for key, values in shares.items()}
    return (
        {"Row": row, "Features": ", ".join(ROWS[row]), **percent, "Samples": f"{result['samples']:,}"}
        | {"KL(p‖a)": result["kl_p_a"], "KL(p‖π)": result["kl_p_pi"], "KL(π‖a)": result["kl_pi_a"]}
        | {"Distinct-2 over p's": f"{result['distinct_2_pi'] / result['distinct_2_p']:.2f}"}
    )


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DISTILGPT2 if gpu else PYTHIA)
    parser.add_argument("--samples", type=int, default=262_144 if gpu else 27_648)
    parser.add_argument("--tokens", type=int, default=24 if gpu else 8)
    parser.add_argument("--pool", type=int, default=1_048_576 if gpu else 32_768)
    parser.add_argument("--eval_samples", type=int, default=16_384 if gpu else 1536)
    parser.add_argument("--rows", type=int, nargs="+", default=list(ROWS))
    options = parser.parse_args()
    write_table("benchmarks", "published", [line(options, row, {}) for row in options.rows])
    for row in WITHOUT.keys() & options.rows:
        (setting,), shown = WITHOUT[row], ("Desired", "After", "KL(p‖π)", "KL(π‖a)", "Distinct-2 over p's")
        lines = {"off": line(options, row, WITHOUT[row]), "on": line(options, row, {})}
        table = [{f"`{setting}`": state} | {key: own[key] for key in shown} for state, own in lines.items()]
        write_table("divergences", setting, table)


if __name__ == "__main__":
    main()
