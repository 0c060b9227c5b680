"""vLLM as the proposal, through TRL's integration. Its log-probabilities are q; the policy's are scored here."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import set_seed

from .._trl import vllm_generation
from ..ebm.proposal import Sampler
from ..ebm.records import total
from ..learning.records import Samples
from ..lm.decoding import Decoded
from ..lm.model import LanguageModel, padded
from ..lm.prompts import Prompt
from ..lm.texts import completion_ids
from .config import GDCConfig


@dataclass(frozen=True)
class EngineSampler(Sampler):
    """The policy as a serving engine computes it: near enough to sample from, but not equal."""

    engine: Any = None
    max_ratio: float = math.inf

    @classmethod
    def start(cls, policy: LanguageModel, args: GDCConfig, accelerator: Accelerator) -> EngineSampler:
        if policy.network.is_encoder_decoder:
            raise ValueError("use_vllm needs a causal model.")
        if args.vllm_mode == "server" and policy.temperature != 1:
            raise ValueError("A vLLM server may report untempered log-probabilities. Use temperature=1 or 'colocate'.")
        loading: Any = args.model_init_kwargs or {}
        engine = vllm_generation()(
            model=policy.network.model,
            accelerator=accelerator,
            processing_class=policy.tokenizer,
            mode=args.vllm_mode,
            server_base_url=args.vllm_server_base_url,
            server_timeout=args.vllm_server_timeout,
            lora_sync_output_dir=str(Path(args.output_dir, "_vllm")),  # `Trainer` uploads no name that starts so.
            trust_remote_code=bool(loading.get("trust_remote_code")),
            tensor_parallel_size=args.vllm_tensor_parallel_size,
            gpu_memory_utilization=args.vllm_gpu_memory_utilization,
            max_model_length=args.vllm_max_model_length,
            max_num_seqs=args.per_device_train_batch_size
            * args.gradient_accumulation_steps
            * args.vllm_tensor_parallel_size,
            temperature=policy.temperature,
            repetition_penalty=1.0,
            top_p=1.0,
            top_k=0,
            min_p=0.0,
            max_completion_length=policy.max_new_tokens,
            logprobs=0,
            generation_kwargs={"stop_token_ids": list(policy.stop_ids), "ignore_eos": True},
        )
        return cls(policy, engine=engine, max_ratio=args.vllm_max_ratio or math.inf)

    def for_batch(self, samples: int, *seed: object) -> Sampler:
        """A colocated engine draws from this process's generators, which TRL seeds by rank alone.

        A seed in the request would not do: every copy of a prompt would get the same completion.
        """
        if samples < self.lm.world.size:  # A process with no share would not call the engine, which waits for all.
            return Sampler(self.lm)
        if self.engine.mode == "colocate":
            group = self.lm.world.rank // self.engine.tensor_parallel_size  # Its processes must draw alike.
            set_seed(int(self.lm.uniforms(1, *seed, group)[0, 0, 0] * 2**32))
        return self

    def bounded(self, samples: Samples) -> tuple[Samples, dict[str, float]]:
        """With q raised wherever a sequence's π/q exceeds `max_ratio`, and figures for the ratios as they were."""
        batch = samples.batch
        log_ratio = total(batch.log_pi) - total(batch.log_q)
        excess = (log_ratio - math.log(self.max_ratio)).clamp(min=0)
        log_q = batch.log_q + (excess / batch.lengths).float()[:, None] * batch.mask
        ratio = log_ratio.exp()
        found = {
            "min": ratio.min(),
            "mean": ratio.mean(),
            "max": ratio.max(),
            "truncated": (excess > 0).double().mean(),
        }
        figures = {f"vllm_ratio/{name}": float(value) for name, value in found.items()}
        return replace(samples, batch=replace(batch, log_q=log_q)), figures

    def refresh(self) -> None:
        self.engine.sync_weights()

    def draws_from(self, lm: LanguageModel) -> bool:
        return False

    def sample(self, prompts: list[Prompt], uniforms: Tensor, slopes: bool = False) -> Decoded:
        _, completions, log_probs, *_ = self.engine.generate([list(prompt.ids) for prompt in prompts], None, 1)
        if log_probs is None or any(entry[0] is None for row in log_probs for entry in row):
            raise ValueError("vLLM returned no log-probability for some sampled token, so its weight is unknown.")
        ids, lengths = padded([completion_ids(self.lm, row) for row in completions], self.lm.max_new_tokens)
        log_q = torch.zeros(ids.shape)
        log_q[torch.arange(ids.shape[1]) < lengths[:, None]] = torch.tensor([e[0] for row in log_probs for e in row])
        return Decoded(ids, lengths, log_q, None)
