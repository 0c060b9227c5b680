"""Grammars as scorers, and their masks against the scorer in every tokenisation."""

import copy
import math
import time

import numpy as np
import pytest
import tiny
import torch
import vocabularies
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from disco_trl import scorers
from disco_trl.lm.masks import Masks
from disco_trl.lm.model import LanguageModel
from disco_trl.lm.steering import Prefixes
from disco_trl.lm.texts import Texts
from disco_trl.scorers import Grammar, check_prefix
from disco_trl.scorers.calling import ScorerError


class Person(BaseModel):
    name: str
    age: int


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ({"regex": r"\d+/é"}, ["12/é"], ["12/é ", "12/", "", "x12/é"]),
        ({"regex": ""}, [""], ["a"]),
        ({"regex": ".+"}, ["a"], ["a\ufffd"]),
        ({"lark": 'start: "(" start ")" | "x"'}, ["x", "((x))"], ["((x)", "()"]),
        (
            {"json_schema": Person},
            ['{"name": "A", "age": 3}', ' {\n    "name": "\\u00e9",\n    "age": 3\n}\n'],
            ['{"name": "A"}', '{"name": "A", "age": 3.5}', '{"name": "A", "age": 3} Done'],
        ),
        ({"json_schema": '{"enum": ["a", 1]}'}, ['"a"', "1"], ["a", "2"]),
    ],
)
def test_a_grammar_judges_whole_finished_texts(grammar, good, bad):
    scorer = Grammar(**grammar)
    for same in (scorer, copy.deepcopy(scorer), scorers.from_dict(scorer.to_dict())):
        assert same(completions=good + bad) == [True] * len(good) + [False] * len(bad)
    assert scorer(completions=good[:1], completion_finished=[False]) == [False]


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "No text matches"),
        ({"regex": "a" * 2_000_000}, "the limit is"),
        ({"lark": "start: missing"}, "missing"),
        ({"json_schema": "person.json"}, "not a file name"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "file:///other.json"}}, "does not fetch"),
    ],
)
def test_a_bad_grammar_is_refused_quickly(grammar, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        Grammar(**grammar)
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("kind", "prompt"),
    [("byte-level", "he said"), ("byte-level", "prefill"), ("wordpiece", ""), ("wordpiece", "he said ")]
    + [("sentencepiece", ""), ("sentencepiece", "he said"), ("legacy sentencepiece", "chat")],
)
def test_masks_allow_exactly_the_token_sequences_that_pass(kind, prompt):
    """Every sequence of up to two tokens and a stop; and longer ones, which may split a character, along the masks."""
    tokenizer = vocabularies.KINDS[kind]()
    lm = LanguageModel(tiny.model(vocab_size=len(tokenizer) + 2), tokenizer, 5, stop_ids=[2, 6])
    asked = [{"role": "user", "content": "he"}]
    (prompt,) = lm.encode(
        [{"chat": asked, "prefill": [*asked, {"role": "assistant", "content": "h"}]}.get(prompt, prompt)]
    )
    grammar, texts = Grammar(r"(he|she| her| ?h ?is|h?é|<think>)"), Texts(lm)
    masks, prefixes, reached = (
        Masks(lm, [grammar]),
        Prefixes([prompt], torch.zeros(1, 0, dtype=torch.long), None),
        set(),
    )
    for _ in range(4):
        allowed = torch.from_numpy(np.unpackbits(masks(prefixes).numpy(), 1, bitorder="little"))
        assert allowed[:, 2].equal(allowed[:, 6])
        reached |= set(map(tuple, prefixes.ids[allowed[:, 2] == 1].tolist()))
        allowed[:, [2, 6]] = 0
        parents, tokens = allowed.nonzero().T
        prefixes = Prefixes([prompt] * len(parents), torch.cat([prefixes.ids[parents], tokens[:, None]], 1), parents)
    assert reached and all(grammar.score_text(texts.text(prompt, ids)) for ids in reached)
    assert kind == "wordpiece" or any(texts.text(prompt, ids).endswith("é") for ids in reached)

    tokens = [token for token in range(lm.network.vocabulary) if token not in lm.stop_ids]
    starts = [t for t in tokens if texts.text(prompt, [t]).strip("\ufffd #")[:1] in "hsi<"]
    starts = [t for t in starts if "\ufffd" not in texts.text(prompt, [t])]
    short = [(), *((token,) for token in tokens), *((first, second) for first in starts for second in tokens)]
    passing = {ids for ids in short if grammar.score_text(texts.text(prompt, ids))}
    assert passing and passing <= reached


def test_a_field_is_a_label():
    texts = [
        '{"pet": {"kind": "cat"}}',
        '{"pet": {"kind": true}}',
        '{"pet.kind": 3}',
        '{"pet": "kind"}',
        "[1]",
        "4",
        "{",
    ]
    assert scorers.Field("pet.kind")(completions=texts) == ["cat", "true", "3", *["other"] * 4]


EARLY = [
    scorers.Length("words", maximum=2),
    scorers.Length("characters", maximum=4),
    ~scorers.Length("characters", minimum=5),
    ~scorers.Keywords(["a", "b a"]),
    ~scorers.Regex("ab"),
    ~scorers.Regex("a$"),
    ~scorers.Regex(r"a\b"),
    ~scorers.Regex("a(?!b)"),
    scorers.Regex("^a+b"),
    scorers.Regex("^[ab]*$"),
    scorers.Regex("^a|b"),
    scorers.ValidJSON(),
    Grammar("a+ b") | ~scorers.Regex("b"),
    ~(scorers.Regex("a") & scorers.Keywords("b")),
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text('ab 1"\n\u0301', max_size=7))
def test_a_built_in_prefix_never_rules_out_a_text_that_passes(text):
    for scorer in EARLY:
        if scorer(completions=[text])[0]:
            check_prefix(scorer, [text])


@pytest.mark.parametrize(
    ("scorer", "good", "bad"),
    [
        (scorers.Length("words", maximum=2), "a b", "a b c d e f"),
        (~scorers.Keywords("cat"), "cats and dogs", "a cat and a dog"),
        (~scorers.Regex("\n"), "ab", "a\nbcd"),
        (scorers.Regex("^[a-z ]*$"), "ab", "aBcde"),
        (scorers.ValidJSON(), " [1]", "Sure: [1]"),
        (Grammar("a+") | Grammar("b+"), "bb", "abaaa"),
    ],
)
def test_built_in_scorers_tell_early(scorer, good, bad):
    found = check_prefix(scorer, [good, bad])
    assert found["passing"] == found["failing"] == 1 and found["saved"] > 0.3


def test_the_check_catches_a_prefix_that_gives_up_too_soon():
    class Balanced(scorers.Scorer):
        def score_text(self, text):
            return text.count("(") == text.count(")")

        def prefix(self, completions):
            return [self.score_text(text) for text in completions]

    with pytest.raises(ScorerError, match=r"False for '\(', but '\(a\)'"):
        check_prefix(Balanced(), ["(a)"])
    Balanced.prefix = lambda self, completions: [math.nan] * len(completions)
    with pytest.raises(ScorerError, match="finite guess"):
        check_prefix(Balanced(), ["(a)"])


def test_a_subclass_with_its_own_rule_inherits_no_early_verdict():
    class Lenient(scorers.ValidJSON):
        def score_text(self, text):
            return super().score_text(text.removeprefix("Sure:"))

    assert check_prefix(Lenient(), ["Sure: 1", "no way"])["saved"] == 0
