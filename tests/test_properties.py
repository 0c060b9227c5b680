"""Properties of the config and the saved format."""

import json
import math
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from accelerate.commands.config.config_args import load_config_from_file
from hypothesis import given
from hypothesis import strategies as st

from disco_trl import GDCConfig, Target, scorers
from disco_trl.ebm import saving
from disco_trl.ebm.fit import GroupFit
from disco_trl.maths.caps import Cap

NAMES = st.text(min_size=1, max_size=6)
NUMBERS = st.floats(-1e6, 1e6)
GOALS = (
    NUMBERS
    | st.tuples(NUMBERS, st.none())
    | st.tuples(st.none(), NUMBERS)
    | st.tuples(st.floats(-9, 0), st.floats(0, 9))
)
MODEL, TOKENIZER = tiny.model(), tiny.tokenizer()


@given(st.dictionaries(NAMES, st.tuples(GOALS, NUMBERS), min_size=1, max_size=3), st.floats(0.1, 3), st.text())
def test_a_saved_target_comes_back_whole(tmp_path_factory, declared, temperature, group):
    features = {name: scorers.Keywords(["a", "b"], count=True) for name in declared}
    moments = {name: goal for name, (goal, _) in declared.items()}
    settings = {"temperature": temperature, "max_completion_length": 3, "moments_by": "kind"}
    target = Target(MODEL, TOKENIZER, features=features, moments=moments, **settings)
    lambdas = {name: value for name, (_, value) in declared.items()}
    target.report = target.report.with_groups(
        {
            group: GroupFit(
                lambdas, lambdas, {}, 9, 4.5, (0.1, 0.0), (0.2, 0.0), 0, 0.1, 0.1, 0.0, (Cap(1.0, 2.0, 0.0, 0.0),)
            )
        }
    )
    target.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    again = Target.from_pretrained(folder, MODEL, TOKENIZER)
    assert saving.declared(again) == saving.declared(target) and again.lambdas == target.lambdas
    arguments = [{"prompt": "c", "kind": group}], ["a b", "d"]
    assert torch.equal(again.log_score(*arguments), target.log_score(*arguments))


@given(st.data())
def test_a_damaged_target_is_refused_with_its_name(tmp_path_factory, data):
    source = Path(__file__).parent / "fixtures/format-1/checkpoint-7/target.json"
    record, folder = json.loads(source.read_text()), tmp_path_factory.mktemp("target")
    holder = data.draw(st.sampled_from([record, record["base_model"], record["declaration"], record["fit"][""]]))
    del holder[data.draw(st.sampled_from(sorted(holder)))]
    text = data.draw(st.sampled_from([json.dumps(record), "[" * 100_000, source.read_text()[:200]]))
    (folder / "target.json").write_text(text)
    with pytest.raises(ValueError, match="target.json is truncated or is not a saved target"):
        Target.from_pretrained(folder, str(source.parent.parent / "base"))


@given(
    st.sampled_from(["beta", "temperature", "step_kl", "max_completion_length", "fit_samples", "num_generations"]),
    st.floats() | st.integers(-3, 99) | st.text(max_size=3),
)
def test_a_setting_is_kept_through_copies_or_refused_by_name(name, value):
    kinds = (int, float) if name in ("beta", "temperature", "step_kl") else int
    if isinstance(value, kinds) and (0 < value < math.inf or (name, value) == ("beta", 0)):
        config = GDCConfig("unused", use_cpu=True, **{name: value})
        assert not replace(config, learning_rate=1e-5).auto_learning_rate
        copies = pickle.loads(pickle.dumps(config)), replace(config)
        assert all(getattr(other, name) == value for other in copies) and config.to_dict()[name] == value
        assert all(other.auto_learning_rate and other.auto_length for other in copies)
    else:
        with pytest.raises(ValueError, match=name):
            GDCConfig("unused", use_cpu=True, **{name: value})


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parent.parent / "examples/accelerate").iterdir()), ids=lambda file: file.name
)
def test_accelerate_reads_each_example_config(file):
    assert load_config_from_file(str(file)).num_processes == 2
