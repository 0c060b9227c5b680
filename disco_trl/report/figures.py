"""The report's figures, which notebooks can show as they are."""

from matplotlib import rc_context
from matplotlib.figure import Figure

from ..kinds import Record

_BEFORE, _AFTER, _GOAL = "#8a8f98", "#1f6feb", "#c2410c"
_MOST_ROWS, _MOST_PANELS = 40, 8


def draw_figures(record: Record) -> dict[str, Figure]:
    """`moments`, `curves`, `passes` and `tradeoff`, each if the run has data for it."""
    # Names are users' text, and a dollar sign in one must not start a formula.
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}):
        figures = {"moments": _moments(record), "curves": _curves(record), "tradeoff": _tradeoff(record)}
        figures["passes"] = _passes(record)
    return {name: figure for name, figure in figures.items() if figure is not None}


def _moments(record: Record) -> Figure | None:
    """A panel per feature, since their scales differ. With many groups, those that missed come first."""
    panels: dict[str, list[dict]] = {}
    for row in sorted(record["results"], key=lambda row: (row["group"] is not None, row["met"] is not False)):
        if row["quantity"] in ("moment", "reward"):
            panels.setdefault(row["feature"] or "reward", []).append(row)
    panels = {name: rows[:_MOST_ROWS] for name, rows in list(panels.items())[:_MOST_PANELS]}
    if not panels:
        return None
    heights = [len(rows) + 1 for rows in panels.values()]
    figure = Figure((7.5, 0.26 * sum(heights) + 0.55 * len(panels) + 0.4), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (name, rows) in zip(axes, panels.items(), strict=True):
        for when, colour, shift in (("before", _BEFORE, -0.12), ("after", _AFTER, 0.12)):
            places = [index + shift for index in range(len(rows))]
            plot.hlines(places, [row[f"{when}_low"] for row in rows], [row[f"{when}_high"] for row in rows], colour)
            plot.plot([row[when] for row in rows], places, "o", color=colour, label=when, markersize=5)
        for side in {*record["goals"].get(name, ())} - {None}:
            plot.axvline(side, color=_GOAL, linestyle="--", label="desired")
        plot.set_yticks(range(len(rows)), [(row["group"] or "all prompts")[:40] for row in rows])
        plot.set_ylim(len(rows) - 0.4, -0.6)
        plot.set_title(f"{name} (desired: {rows[0]['goal']})" if rows[0]["goal"] else name, loc="left")
    entries = {label: handle for plot in axes for handle, label in zip(*plot.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries.keys(), loc="outside upper right", ncols=3, frameon=False)
    return figure


def _curves(record: Record) -> Figure | None:
    history = record["history"]
    if len(history) < 2:
        return None
    moments = {f"moment/{name}": name for name in list(record["goals"] or record["features"])[:_MOST_PANELS]}
    panels = {
        "Moments": moments or {"reward": "reward"},
        "Divergences, on training batches": {"kl_p_pi": "KL(p‖π)", "kl_pi_a": "KL(π‖a)", "tvd": "TVD"},
        "Effective samples per batch": {"ess": "ESS"},
    }
    figure = Figure((10, 2.9), layout="constrained")
    for plot, (title, lines) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for key, label in lines.items():
            if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
                (line,) = plot.plot(*zip(*points, strict=True), label=label)
                for side in {*record["goals"].get(label, ())} - {None} if key in moments else ():
                    plot.axhline(side, color=line.get_color(), linestyle="--", linewidth=0.8)
        plot.set(title=title, xlabel="step")
        plot.legend(frameon=False)
    return figure


def _passes(record: Record) -> Figure | None:
    """For each verifier, pass@k and the distinct right answers against k."""
    panels: dict[str, dict[str, dict[int, dict]]] = {}
    for row in record["results"]:
        kind, _, k = row["quantity"].partition("@")
        if k:
            panels.setdefault(row["feature"], {}).setdefault(kind, {})[int(k)] = row
    panels = dict(list(panels.items())[:_MOST_PANELS])
    if not panels:
        return None
    figure, titles = Figure((8, 2.7 * len(panels)), layout="constrained"), ("pass@k", "distinct right answers among k")
    for plots, (name, kinds) in zip(figure.subplots(len(panels), 2, squeeze=False), panels.items(), strict=True):
        for plot, title, rows in zip(plots, titles, kinds.values(), strict=False):
            for when, colour in (("before", _BEFORE), ("after", _AFTER)):
                ends = (when, f"{when}_low", f"{when}_high")
                if points := [(k, *map(row.get, ends)) for k, row in rows.items() if row[when] is not None]:
                    ks, values, lows, highs = zip(*points, strict=True)
                    plot.fill_between(ks, lows, highs, color=colour, alpha=0.15, linewidth=0)
                    plot.plot(ks, values, "o-", color=colour, label=when, markersize=4)
            plot.set_xscale("log", base=2)
            plot.set_xticks(list(rows), list(map(str, rows)))
            plot.set(title=f"{name}: {title}" if name else title, xlabel="k", ylim=(0, None))
            plot.legend(frameon=False)
    return figure


def _tradeoff(record: Record) -> Figure | None:
    if not record["tradeoff"]:
        return None
    rates, tvds, lows, highs = zip(*(point.values() for point in record["tradeoff"]), strict=True)
    figure = Figure((5, 2.9), layout="constrained")
    plot = figure.subplots()
    plot.fill_between(rates, lows, highs, color=_AFTER, alpha=0.15, linewidth=0)
    plot.plot(rates, tvds, "o-", color=_AFTER, markersize=4)
    plot.set(xlabel="acceptance rate", ylabel="TVD from the target", xlim=(0, 1.02), ylim=(0, None))
    return figure
