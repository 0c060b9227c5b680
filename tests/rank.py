"""One process of a distributed test: `rank.py BACKEND FOLDER`. `single` and `plain` are the runs to compare with."""

import os
import sys
from pathlib import Path

import tiny
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from peft import LoraConfig

from disco_trl.lm.checks import choose_shortcuts
from disco_trl.lm.model import padded
from disco_trl.training import setup


def backend_settings(backend):
    """Accelerate offers FSDP and DeepSpeed only on accelerators, so on a CPU they need these patches."""
    if backend == "fsdp2":
        original = AcceleratorState.__init__

        def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
            original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
            if fsdp_plugin is not None:
                self.fsdp_plugin = fsdp_plugin
                self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

        AcceleratorState.__init__ = with_fsdp
        return {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    if backend == "plain":
        # Sharded models take no shortcuts, so their critic reads logits. This is one process that does the same.
        setup.choose_shortcuts = lambda lm, precision, sharded: choose_shortcuts(lm, precision, sharded=True)
    if backend.startswith("zero"):
        os.environ["DS_ACCELERATOR"] = "cpu"
        PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.NO)
        sizes = dict.fromkeys(
            ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
        )
        zero = {"stage": int(backend[-1]), "stage3_gather_16bit_weights_on_model_save": True}
        return {"use_cpu": False, "deepspeed": {**sizes, "zero_optimization": zero}}
    return {}


def main(backend, folder):
    settings, processes, seen = backend_settings(backend), int(os.environ.get("WORLD_SIZE", 1)), []
    failing, base = [], Path(folder, f"base-{os.environ.get('RANK')}")
    tiny.model("llama").save_pretrained(base)

    def spy(completions, prompts, **columns):
        seen.append(completions)
        if failing and os.environ.get("RANK", "1") == "1":
            raise KeyError("only on the last process")
        return [prompt != "d" and "a" in text for prompt, text in zip(prompts, completions, strict=True)]

    def make():
        return tiny.trainer(
            folder,
            str(base),
            ["a", "b c d a b c", "d"],
            {"peft_config": LoraConfig(target_modules="all-linear"), "eval_dataset": ["a", "d", "d"]},
            features={**tiny.HAS, "spy": spy},
            moments={"b": 0.6},
            constraints=["spy"],
            per_device_train_batch_size=12 // processes,
            gradient_accumulation_steps=2,
            num_generations=8,
            max_completion_length=5,
            max_steps=5,
            adam_epsilon=1e-3,
            learning_rate=0.02,
            chunk_tokens=24,
            fit_samples=600,
            eval_samples=63,
            save_strategy="steps",
            save_steps=3,
            **settings,
        )

    def scores(trainer):
        sequences = [(tiny.A,)] * len(tiny.ALL), *padded(tiny.ALL, 3)
        with trainer.policy.world.whole():
            return [lm.score(*sequences).sum(1) for lm in (trainer.policy, trainer.target.reference)]

    trainer = make()
    trainer.train()
    drawn = seen[-1]
    result = {"backend": trainer.accelerator.distributed_type.value, "processes": trainer.accelerator.num_processes}
    result |= {"scores": scores(trainer), "lambdas": trainer.target.lambdas, "drawn": drawn}
    result |= {"metrics": trainer.evaluate(), "evaluated": len(trainer.evaluation.samples)}
    result["sampled"] = trainer.sample(3, ["a"], seed=0).completions
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    resumed = make()
    resumed.train(f"{folder}/checkpoint-3")
    result["resumed"] = scores(resumed)
    failing.append(True)
    try:
        resumed.evaluate()
    except Exception as error:
        result["error"] = str(error)
    torch.save(result, Path(folder, f"result-{trainer.args.process_index}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
