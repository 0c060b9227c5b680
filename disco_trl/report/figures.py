"""The report's figures, which notebooks can show as they are."""

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..kinds import Record
from .lettering import Lettering

_BEFORE, _AFTER, _GOAL = "#8a8f98", "#1f6feb", "#c2410c"
_MOST_ROWS, _MOST_PANELS, _MOST_LABELS = 40, 8, 24


def draw_figures(record: Record) -> dict[str, Figure]:
    """`shares`, `moments`, `curves`, `passes` and `tradeoff`, each if the run has data for it.

    A figure's label is the key to any names that no installed font could draw.
    """
    names = [name or "" for row in record["results"] for name in (row["feature"], row["group"])]
    names += [*record["features"], *record["titles"].values()]
    names += [row["label"] for rows in record["shares"].values() for row in rows]
    letter, figures = Lettering(names), {}
    kinds = {"shares": _shares, "moments": _moments, "curves": _curves, "passes": _passes, "tradeoff": _tradeoff}
    style: dict = {"font.family": letter.families, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    # Names are users' text, and a dollar sign in one must not start a formula.
    with rc_context(style | {"text.parse_math": False}):
        for name, draw in kinds.items():
            if figure := draw(record, letter):
                figure.set_label(letter.key())
                figures[name] = figure
    return figures


def _shares(record: Record, letter: Lettering) -> Figure | None:
    """A bar chart for each label feature, over all prompts."""
    charts = {name: _largest(rows) for name, rows in record["shares"].items()}
    if not charts:
        return None
    heights = [len(rows) + 0.5 for rows in charts.values()]
    figure = Figure((7.5, min(0.42 * sum(heights) + 0.6 * len(charts) + 0.4, 200)), layout="constrained")
    axes = figure.subplots(len(charts), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (name, rows) in zip(axes, charts.items(), strict=True):
        _bars(plot, rows)
        plot.set_yticks(range(len(rows)), [letter(row["label"]) for row in rows])
        plot.set_ylim(len(rows) - 0.45, -0.55)
        plot.xaxis.set_major_formatter(PercentFormatter(1, decimals=None))
        title, left_out = letter(name), len(record["shares"][name]) - len(rows)
        title += f" (and {left_out:,} smaller labels)" * bool(left_out)
        own = [row for row in record["results"] if (row["quantity"], row["feature"]) == ("share_distance", name)]
        for row in (row for row in own if row["group"] is None):
            title += f": {'mean ' * (len(own) > 1)}distance from the wanted shares{' in a group' * (len(own) > 1)}"
            title += f", {row['before']:.2g} before and {row['after']:.2g} after"
        plot.set_title(title, loc="left", fontsize=9)
    _legend(figure)
    return figure


def _largest(rows: list[Record]) -> list[Record]:
    """In their own order."""
    sizes = [max((row["wanted"] or [0])[0], row["before"][0], row["after"][0]) for row in rows]
    return [rows[place] for place in sorted(sorted(range(len(rows)), key=lambda place: -sizes[place])[:_MOST_LABELS])]


def _bars(plot: Axes, rows: list[Record]) -> None:
    """A wanted range goes on from its low in a lighter shade. Lines are 95% intervals."""
    if wanted := {place - 0.27: row["wanted"] for place, row in enumerate(rows) if row["wanted"]}:
        lows, highs = zip(*wanted.values(), strict=True)
        plot.barh(list(wanted), highs, 0.26, color=_GOAL, alpha=0.25)
        plot.barh(list(wanted), lows, 0.26, color=_GOAL, label="wanted")
    for when, colour, shift in (("before", _BEFORE, 0.0), ("after", _AFTER, 0.27)):
        values, lows, highs = zip(*(row[when] for row in rows), strict=True)
        places = [place + shift for place in range(len(rows))]
        plot.barh(places, values, 0.26, color=colour, label=when)
        plot.hlines(places, lows, highs, "black", linewidth=0.7)


def _legend(figure: Figure) -> None:
    handles = (plot.get_legend_handles_labels() for plot in figure.axes)
    entries = {label: handle for own in handles for handle, label in zip(*own, strict=True)}
    figure.legend(entries.values(), entries.keys(), loc="outside upper right", ncols=3, frameon=False)


def _moments(record: Record, letter: Lettering) -> Figure | None:
    """A panel per feature, since their scales differ. With many groups, those that missed come first."""
    panels: dict[str, list[dict]] = {}
    numeric = {*record["features"]} - record["shares"].keys()
    for row in sorted(record["results"], key=lambda row: (row["group"] is not None, row["met"] is not False)):
        if row["quantity"] == "reward" or (row["quantity"] == "moment" and row["feature"] in numeric):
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
            plot.axvline(side, color=_GOAL, linestyle="--", label="wanted")
        plot.set_yticks(range(len(rows)), [letter(row["group"] or "all prompts") for row in rows])
        plot.set_ylim(len(rows) - 0.4, -0.6)
        title = letter(record["titles"].get(name, name), 60)
        plot.set_title(f"{title} (wanted: {rows[0]['goal']})" if name in record["goals"] else title, loc="left")
    _legend(figure)
    return figure


def _curves(record: Record, letter: Lettering) -> Figure | None:
    history = record["history"]
    if len(history) < 2:
        return None
    moments = {f"moment/{name}": name for name in list(record["goals"] or record["features"])[:_MOST_PANELS]}
    panels = {
        "Moments": moments or {"reward": "reward"},
        "Divergences, on training batches": {"kl_p_pi": "KL(p‖π)", "kl_pi_a": "KL(π‖a)", "tvd": "TVD"},
        "Effective samples per batch": {"ess": "ESS"},
    }
    logged = {key for entry in history for key in entry}
    panels = {title: lines for title, lines in panels.items() if logged & lines.keys()}
    if not panels:
        return None
    figure = Figure((10, 2.9), layout="constrained")
    for plot, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, label in lines.items():
            if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
                (line,) = plot.plot(*zip(*points, strict=True), label=letter(record["titles"].get(label, label), 24))
                for side in {*record["goals"].get(label, ())} - {None} if key in moments else ():
                    plot.axhline(side, color=line.get_color(), linestyle="--", linewidth=0.8)
        plot.set(title=title, xlabel="step")
        plot.legend(frameon=False)
    return figure


def _passes(record: Record, letter: Lettering) -> Figure | None:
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
            plot.set(title=f"{letter(name)}: {title}" if name else title, xlabel="k", ylim=(0, None))
            plot.legend(frameon=False)
    return figure


def _tradeoff(record: Record, letter: Lettering) -> Figure | None:
    if not record["tradeoff"]:
        return None
    rates, tvds, lows, highs = zip(*(point.values() for point in record["tradeoff"]), strict=True)
    figure = Figure((5, 2.9), layout="constrained")
    plot = figure.subplots()
    plot.fill_between(rates, lows, highs, color=_AFTER, alpha=0.15, linewidth=0)
    plot.plot(rates, tvds, "o-", color=_AFTER, markersize=4)
    plot.set(xlabel="acceptance rate", ylabel="TVD from the target", xlim=(0, 1.02), ylim=(0, None))
    return figure
