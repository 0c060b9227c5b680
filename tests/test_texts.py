"""What the model reads of a prompt, and what scorers read of a completion."""

import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import trl
import vocabularies
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification
from vocabularies import KINDS

from disco_trl import DistributionalTrainer, GDCConfig, Target, scorers

pytestmark = pytest.mark.usefixtures("short_study")

PAD, BOS, EOS, END = 0, 1, 2, 6
ASK = {"role": "user", "content": "The doctor"}
TOOL = {"type": "function", "function": {"name": "walk", "parameters": {"type": "object"}}}
every_kind = pytest.mark.parametrize("kind", KINDS)


def network(tokenizer, family="llama", **settings):
    ids = {"bos_token_id": BOS, "eos_token_id": [EOS, END], "pad_token_id": PAD}
    return tiny.model(family, vocab_size=len(tokenizer), **{**ids, **settings})


class Spy:
    """A target whose reward records what it is given."""

    def __init__(self, tokenizer, model=None, **settings):
        self.tokenizer = tokenizer
        self.target = Target(model or network(tokenizer), tokenizer, reward_funcs=self.record, **settings)

    def record(self, **columns):
        self.seen = columns
        return [0] * len(columns["completions"])

    def __call__(self, prompt, completion):
        self.target.log_score([prompt], [completion])
        return {name: values[0] for name, values in self.seen.items()}

    def read(self, row):
        return self.tokenizer.decode(self(row, [EOS])["prompt_ids"])


def after(tokenizer, start, rest):
    """The ids that `rest` has in the whole text."""
    own, whole = (tokenizer(text, add_special_tokens=False).input_ids for text in (start, start + rest))
    assert whole[: len(own)] == own
    return whole[len(own) :]


@every_kind
def test_prompt_and_completion_make_the_text_that_the_model_wrote(kind):
    tokenizer = KINDS[kind]()
    spy, prompt = Spy(tokenizer), "The doctor said that"
    for rest in (" she was", "s", " he </think>"):
        ids = [*after(tokenizer, prompt, rest), EOS]
        assert spy(prompt, ids)["completions"] == rest
        assert spy(prompt, rest)["completions"] == rest
    assert spy(prompt, " she was")["completion_ids"] == [*after(tokenizer, prompt, " she was"), EOS]
    assert spy("", "The doctor")["completions"] == "The doctor"
    assert EOS not in spy(prompt, [EOS])["prompt_ids"]


@every_kind
def test_only_stop_and_padding_tokens_are_dropped(kind):
    tokenizer = KINDS[kind]()
    (she,), spy = after(tokenizer, "that", " she"), Spy(tokenizer)
    assert spy("that", [PAD, she, END])["completions"] == " she"
    assert spy("that", [she, 8, BOS])["completions"].replace(" ", "") == "she</think><s>"
    assert Spy(tokenizer, eos_token_id=she)("that", [EOS, she])["completions"].strip() == "</s>"
    assert spy("that", " she<|end|>")["completion_ids"] == [she, END]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_bytes_keep_to_their_own_characters(kind):
    tokenizer = KINDS[kind]()
    spy, smile = Spy(tokenizer), after(tokenizer, "he", "🙂")
    assert spy("he🙂", smile)["completions"] == spy("he🙂", "🙂")["completions"] == "🙂"
    assert set(spy("he🙂", smile[:2])["completions"]) == {"\ufffd"}
    seen = spy({"input_ids": [*tokenizer("he🙂").input_ids, *smile[:2]]}, smile[2:])
    assert (seen["prompts"], seen["completions"]) == ("he🙂", "🙂")


def test_a_space_that_the_tokenizer_drops_is_not_doubled():
    spy = Spy(vocabularies.wordpiece())
    ids = [*after(spy.tokenizer, "that", " she"), EOS]
    assert spy("that ", ids)["completions"] == "she" and spy("that ", "she")["completion_ids"] == ids


def judge(tokenizer):
    return network(tokenizer, auto=AutoModelForSequenceClassification, num_labels=1, seed=1)


def assert_reads(tokenizer, prompt, completion, ids, policy=None):
    """The reward model's score is that of these ids."""
    reward = scorers.RewardModel(judge(tokenizer), tokenizer)
    found = Target(policy or network(tokenizer), tokenizer, reward_funcs=reward).given([prompt], [completion]).rewards
    assert found.item() == pytest.approx(judge(tokenizer)(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_reward_model_reads_one_bos_and_both_kinds_of_prompt():
    tokenizer = vocabularies.sentencepiece()
    assert_reads(tokenizer, "<s> he said", " she", tokenizer("he said she").input_ids)
    reward, answer = scorers.RewardModel(judge(tokenizer), tokenizer), [{"role": "assistant", "content": "she"}]
    alone = reward(["he"], [" she"]) + reward([[ASK]], [answer])
    assert reward(["he", [ASK]], [" she", answer]) == pytest.approx(alone)


def test_a_decoders_text_is_its_own_but_never_runs_into_the_prompt():
    tokenizer = vocabularies.sentencepiece("$A </s>")
    t5, ids = network(tokenizer, "t5", decoder_start_token_id=PAD), tokenizer("she was").input_ids
    seen = Spy(tokenizer, t5)("he said", ids)
    assert seen["completions"] == "she was" and seen["prompt_ids"][-1] == EOS
    assert_reads(tokenizer, "he said", ids, tokenizer("he said she was").input_ids, t5)

    tokenizer = vocabularies.sentencepiece("<s> $A </s>")
    seen = Spy(tokenizer, network(tokenizer, "bart", decoder_start_token_id=EOS, eos_token_id=EOS))("he", "she")
    assert seen["completions"] == "she" and seen["completion_ids"] == tokenizer("she").input_ids


@every_kind
@pytest.mark.parametrize(
    ("row", "turn"),
    [
        ({"prompt": [ASK]}, "she was"),
        ({"prompt": [ASK], "tools": [TOOL]}, "she was"),
        ({"prompt": [ASK, {"role": "assistant", "content": "he said"}]}, "he said she was"),
        ({"prompt": [ASK], "chat_template_kwargs": {"thinking": True}}, "<think> she </think> was"),
    ],
)
def test_scorers_and_reward_models_read_one_whole_turn(kind, row, turn):
    tokenizer = KINDS[kind]()
    spy, answer = Spy(tokenizer), [{"role": "assistant", "content": turn}]
    whole = tokenizer.apply_chat_template([ASK, *answer], tools=row.get("tools"))["input_ids"]
    start = list(spy(row, [EOS])["prompt_ids"])
    assert whole[: len(start)] == start
    seen = spy(row, whole[len(start) :])
    assert seen["prompts"] == [ASK] and seen["completions"][0]["content"].split() == turn.split()
    if not (kind == "legacy sentencepiece" and "<think>" in turn):  # It writes a space of its own after a tag.
        assert seen["completions"] == answer and spy(row, answer)["completion_ids"] == whole[len(start) :]
        assert_reads(tokenizer, row, whole[len(start) :], whole)


@pytest.mark.parametrize(
    ("name", "options", "opening"),
    [
        ("deepseek_r1_distill", {}, "<think>\n"),
        ("qwen3_thinking_2507", {}, "<think>\n"),
        ("nemotron_3_nano", {}, "<think>\n"),
        ("qwen3", {"enable_thinking": False}, ""),
        ("gemma3", {}, ""),
        ("llava_next", {}, ""),
        ("idefics3", {}, ""),
        ("mistral", {}, ""),
    ],
)
def test_published_templates(name, options, opening):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    spy = Spy(tokenizer, chat_template_kwargs=options)
    for content in ("The doctor <b>", [{"type": "text", "text": "The doctor <b>"}]):
        chat = [{"role": "user", "content": content}]
        assert "The doctor <b>" in spy.read(chat) and "'type'" not in spy.read(chat)
        assert spy(chat, tokenizer("she").input_ids)["completions"][0]["content"] == opening + "she"


def test_a_rows_tools_and_options_reach_the_template_without_filler():
    def call(**arguments):
        return [ASK, {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": arguments}}]}, ASK]

    spy = Spy(vocabularies.byte_level(), chat_template_kwargs={"note": "shared"})
    rows = [
        {"prompt": call(x=1), "tools": [TOOL], "chat_template_kwargs": {"note": "own"}},
        {"prompt": call(y=2), "tools": [{"type": "search"}], "chat_template_kwargs": {"thinking": False}},
        {"prompt": [ASK], "tools": None, "chat_template_kwargs": None},
    ]
    render = spy.tokenizer.apply_chat_template
    for row, stored in zip(rows, Dataset.from_list(rows), strict=True):
        options = {"note": "shared", **(row["chat_template_kwargs"] or {})}
        expected = render(row["prompt"], row["tools"], tokenize=False, add_generation_prompt=True, **options)
        as_json = {name: value if name == "prompt" else json.dumps(value) for name, value in row.items()}
        assert spy.read(stored) == spy.read(as_json) == expected
        assert spy(stored, [EOS])["prompts"] == row["prompt"]


def test_a_null_that_no_table_filled_in_is_kept():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"x": None}}}]}
    spy = Spy(vocabularies.byte_level())
    assert '{"x": null}' in spy.read([ASK, call, ASK])
    assert "null" not in spy.read([ASK, call, {**ASK, "tool_calls": None}])  # A table's row, with a message added.


def test_a_template_that_misreads_strings_gets_parts():
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
    assert Spy(tokenizer).read([ASK]) == "The doctor"


def test_a_processors_own_template_is_used():
    tokenizer = vocabularies.byte_level()
    template = "{% for part in messages[0].content %}{{ part.text }}{% endfor %} said"
    spy = Spy(SimpleNamespace(tokenizer=tokenizer, chat_template=template), network(tokenizer))
    assert tokenizer.decode(spy([ASK], [EOS])["prompt_ids"]) == "The doctor said"


def test_given_ids_win_over_a_prompt_that_they_do_not_match():
    spy = Spy(vocabularies.byte_level(), chat_template_kwargs={"thinking": True})
    ids = spy.tokenizer("he said").input_ids
    assert spy({"input_ids": ids, "prompt": {"text": "he said"}}, " she")["prompts"] == "he said"
    assert spy({"input_ids": ids, "prompt": [ASK]}, "she")["completions"][0]["content"] == "she"


def test_a_prefill_is_compiled_on_a_line_of_its_own():
    tokenizer, chat = vocabularies.byte_level(), [{**ASK, "content": "# Add"}, {"role": "assistant", "content": "x ="}]
    target = Target(network(tokenizer), tokenizer, constraints=scorers.Compiles(with_prompt=True))
    assert target.log_score(chat, [" 1", " )"]).isfinite().tolist() == [True, False]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'.*text only"),
        ({"prompt": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]}, "audio"),
        ({"prompt": [{"role": "user", "content": [{"video": "a.mp4"}]}]}, "'video'"),
        ({"prompt": [{**ASK, "images": ["a.png"]}]}, "'images'"),
        ({"prompt": "he", "image": "a.png"}, "'image'.*another name"),
        ({"input_ids": [BOS], "input_features": torch.zeros(2)}, "audio"),
        ({"prompt": [ASK], "tools": "walk"}, "not JSON"),
        ({"prompt": [{"from": "human", "value": "he"}]}, "needs a 'role'"),
    ],
)
def test_what_the_model_cannot_read_is_refused_by_name(row, message):
    with pytest.raises(ValueError, match=message):
        Spy(vocabularies.byte_level()).read(row)


def test_what_a_template_leaves_out_is_named():
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    spy = Spy(tokenizer)
    with pytest.warns(UserWarning, match="no place for tools"):
        spy.read({"prompt": [ASK], "tools": [TOOL]})
    with pytest.warns(UserWarning, match="leaves out 'system'"):
        spy.read([{"role": "system", "content": "The"}, ASK])
    with warnings.catch_warnings(action="error"):
        assert spy.read({"prompt": [ASK], "tools": [], "images": [], "image": None}) == "The doctor"


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "wordpiece"])
@pytest.mark.parametrize("prompt", ["The doctor said that", [ASK, {"role": "assistant", "content": "said that"}]])
def test_a_moment_on_the_next_word_is_learned(tmp_path, kind, prompt):
    tokenizer = KINDS[kind]()
    model, (she,) = network(tokenizer), after(tokenizer, "that", " she")
    model.lm_head = torch.nn.Linear(32, len(tokenizer))
    model.lm_head.bias.data[she] = 2
    feature = scorers.Regex(r"^(said that)? she\b")
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "max_completion_length": 1, "max_steps": 24}
    config = GDCConfig(str(tmp_path), features={"she": feature}, moments={"she": 0.5}, **quiet)
    adapter = LoraConfig(target_modules=["v_proj", "lm_head"], lora_alpha=64)
    trainer = DistributionalTrainer(config, tokenizer, model, train_dataset=[prompt], peft_config=adapter)
    ids = trainer.policy.encode([prompt])[0].ids
    before = tiny.log_probs(trainer.model, ids, [(she,)]).exp().item()
    trainer.train()
    assert before < 0.15 and 0.3 < tiny.log_probs(trainer.model, ids, [(she,)]).exp().item() < 0.7
