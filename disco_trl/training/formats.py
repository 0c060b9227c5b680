"""Bring the training state of an older checkpoint up to the current format.

Format 3 is one flat record, keyed `component/field`. Formats 1 and 2 were nested as the objects of their day were, and
format 1 had no twist. A component that a format lacked is left out, and starts anew.
"""

from collections.abc import Callable

from ..kinds import Record

FORMAT_VERSION = 3


def upgraded(record: Record, version: int) -> Record:
    for earlier in range(version, FORMAT_VERSION):
        record = _UPGRADES[earlier](record)
    return record


def _from_1(state: Record) -> Record:
    state["engine"]["objective"]["credit"]["guide"] = None
    return state


def _from_2(state: Record) -> Record:
    engine, step_size = state["engine"], state["step_size"]
    objective = engine["objective"]
    credit, correction = objective["credit"], objective["correction"]
    critic, guide = credit["critic"], credit["guide"]
    evidence = critic["evidence"]
    # One critic served every divergence. The run that resumes takes the component that it has.
    either = {
        "level": credit["level"],
        "features/successes": credit["passed"],
        **_under("features/regression", {"weights": evidence["table"], **_only(evidence, "counts", "centre", "scale")}),
        **_under("values", _regressor(critic, credit["memory"])),
    }
    residuals = {"values_residual": credit["surprise"], "twist_residual": guide["surprise"] if guide else 0.0}
    twist = {"top": guide["top"], **_under("regressor", _regressor(guide, guide["memory"]))} if guide else {}
    # The rate that was found had been written into the saved scheduler, so it is that schedule's peak.
    rate = {"base": step_size["rate"], "found": 1.0, "recovery": 1.0, "steady": step_size["measurements"]}
    components = {
        "collector": _only(engine, "handed_over", "lagged_weights"),
        "estimator": {
            **_only(objective, "token_credit", "baseline", "power"),
            "partition/known": objective["normaliser"]["memory"],
        },
        "critic": {**either, **residuals, "variance": credit["variance"], **_under("twist", twist)},
        "baseline": {**either, "spread": credit["spread"]},
        "probe": {"sequences": step_size["probe"]},
        "guard": _only(state["watch"], "distance", "last", "jitter", "best", "ess", "best_ess", "good", "recoveries"),
        "handover": _only(engine, "lead"),
        "moments": {**correction, "reward_spread": correction["reward_spread"] or 0.0},
        "sharpening": objective["sharpening"],
        "rate": {**rate, **_only(step_size, "goal", "measurements")},
        "refit": state["refit"],
    }
    return {key: value for name, fields in components.items() for key, value in _under(name, fields).items()}


def _regressor(owner: Record, memory: Record) -> Record:
    return {**_only(owner, "net", "optimizer"), **_under("replay", memory)}


def _only(fields: Record, *names: str) -> Record:
    return {name: fields[name] for name in names}


def _under(prefix: str, fields: Record) -> Record:
    return {f"{prefix}/{name}": value for name, value in fields.items()}


_UPGRADES: dict[int, Callable[[Record], Record]] = {1: _from_1, 2: _from_2}
