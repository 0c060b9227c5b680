"""vLLM as the proposal, through TRL's integration. Its log-probabilities are q; the policy's are scored here."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from .._trl import vllm_generation
from ..ebm.proposal import Sampler
from ..lm.decoding import Decoded
from ..lm.model import LanguageModel, padded
from ..lm.prompts import Prompt
from ..lm.texts import completion_ids
from .config import GDCConfig


@dataclass(frozen=True)
class EngineSampler(Sampler):
    """The policy as a serving engine computes it: near enough to sample from, but not equal."""

    engine: Any = None

    @classmethod
    def start(cls, policy: LanguageModel, args: GDCConfig, accelerator: Accelerator) -> "EngineSampler":
        if policy.network.is_encoder_decoder:
            raise ValueError("use_vllm needs a causal model.")
        if args.vllm_mode == "server" and policy.temperature != 1:
            raise ValueError("A vLLM server may report untempered log-probabilities. Use temperature=1 or 'colocate'.")
        engine = vllm_generation()(
            model=policy.network.model,
            accelerator=accelerator,
            processing_class=policy.tokenizer,
            mode=args.vllm_mode,
            server_base_url=args.vllm_server_base_url,
            server_timeout=args.vllm_server_timeout,
            lora_sync_output_dir=args.output_dir,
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
        return cls(policy, engine=engine)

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
