"""Small tokenizers of the three kinds, built with the pipelines of their model families."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<|user|>", "<|assistant|>", "<|end|>", "<think>", "</think>"]
TEXT = ["The doctor said that she was walking home", "he said that her doctor was his"]
CHAT = (
    "<s>{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ note or '' }}"
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think>' if thinking }}{% endif %}"
)


def byte_level():
    """As GPT-2's."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        TEXT,
        trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False),
    )
    return _wrapped(core, "$A")


def sentencepiece(template="<s> $A", legacy=False):
    """As Llama 2's, with byte fallback. The legacy form puts a space after every special token too."""
    words = sorted({"▁" + word for line in TEXT for word in line.split()})
    names = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.printable[:94], *words, "ing"]
    scores = [(name, -20.0 if name.startswith("<0x") else -1.0) for name in names]
    core = Tokenizer(models.Unigram(scores, unk_id=3, byte_fallback=True))
    if legacy:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return _wrapped(core, template)


def wordpiece():
    """As BERT's."""
    words = sorted({word for line in TEXT for word in line.split()})
    names = [*SPECIAL, *string.printable[:94], *(f"##{letter}" for letter in string.ascii_letters), *words, "##ing"]
    core = Tokenizer(models.WordPiece({name: index for index, name in enumerate(names)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return _wrapped(core, "<s> $A </s>")


def _wrapped(core, template):
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=False))
    made = PreTrainedTokenizerFast(tokenizer_object=core, **names, extra_special_tokens=SPECIAL[4:])
    made.chat_template = CHAT
    return made


KINDS = {
    "byte-level": byte_level,
    "sentencepiece": sentencepiece,
    "legacy sentencepiece": lambda: sentencepiece(legacy=True),
    "wordpiece": wordpiece,
}
