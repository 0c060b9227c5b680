"""The verifier task: finish a lucky ticket, whose last three digits have the same sum as its first three.

Its model is trained here, on tickets of which a third are made lucky.
"""

import random
from itertools import product

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_linear_schedule_with_warmup

HALVES = list(product(range(10), repeat=3))
PROMPTS = [" ".join(map(str, half)) for half in random.Random(0).sample(HALVES, len(HALVES))]


def lucky(prompts, completions, **columns):
    def digits(text):
        return [int(character) for character in text if character.isdigit()]

    pairs = zip(map(digits, prompts), map(digits, completions), strict=True)
    return [len(end) == 3 and sum(end) == sum(start) for start, end in pairs]


def train(folder, steps=600, batch=128):
    halves = torch.tensor(HALVES)

    def examples():
        starts = halves[torch.randint(len(halves), (batch,))]
        allowed = (starts.sum(1, keepdim=True) == halves.sum(1)) | (torch.rand(batch, 1) > 1 / 3)
        tickets = torch.cat([starts, halves[torch.multinomial(allowed.float(), 1)[:, 0]]], 1)
        return tickets, tickets

    pretrain(folder, "0123456789", examples, steps)


def pretrain(folder, words, examples, steps):
    """Save a small Llama over `words` and a stop token, trained on the ids and labels that `examples` draws."""
    torch.manual_seed(0)
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate([*words, "</s>"])}, "</s>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    stop = len(words)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=stop + 1, bos_token_id=stop, eos_token_id=stop, **shape))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in range(steps):
        ids, labels = examples()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>").save_pretrained(folder)
