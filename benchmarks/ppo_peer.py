"""TRL 1.12's PPO on a reward that reads text. It runs in a process whose path has that release first."""

from types import SimpleNamespace

import torch
from transformers import AutoModelForSequenceClassification
from trl.experimental.ppo import PPOConfig, PPOTrainer


class Retokenised(torch.nn.Module):
    """PPO feeds a reward model the policy's ids, and reads `score` of its backbone's last states."""

    base_model_prefix = "backbone"

    def __init__(self, tokenizer, reward):
        super().__init__()
        self.tokenizer, self.reward, self.score = tokenizer, reward, torch.nn.Identity()

    def backbone(self, input_ids, attention_mask, **ignored):
        rows = [ids[real.bool()] for ids, real in zip(input_ids, attention_mask, strict=True)]
        values = torch.tensor(self.reward(self.tokenizer.batch_decode(rows, skip_special_tokens=True)))
        return SimpleNamespace(hidden_states=[values.to(input_ids.device)[:, None, None].expand(*input_ids.shape, 1)])


def ppo_trainer(arguments, reward, tokens, beta, episodes, stop_token="eos", **fields):
    model, tokenizer = arguments["model"], arguments["processing_class"]
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    data = arguments["train_dataset"].map(
        lambda row: {"input_ids": tokenizer(row["prompt"]).input_ids}, remove_columns="prompt"
    )
    config = PPOConfig(
        response_length=tokens,
        kl_coef=beta,
        temperature=1.0,
        total_episodes=episodes,
        num_sample_generations=0,
        stop_token=stop_token,
        bf16=torch.cuda.is_available(),
        **fields,
    )
    value = AutoModelForSequenceClassification.from_pretrained(
        model.config._name_or_path, num_labels=1, dtype=model.dtype
    )
    torch.nn.init.zeros_(value.score.weight)
    return PPOTrainer(
        config,
        tokenizer,
        model,
        None,
        Retokenised(tokenizer, reward),
        data,
        value,
        peft_config=arguments["peft_config"],
    )
