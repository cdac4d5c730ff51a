"""Draw plots as inline SVG. Their labels stay text, which matplotlib escapes."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Concatenate

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from xcrossnet_rec.terminal import printable

# Told apart with any common colour blindness.
COLOURS = ("#2f5fd0", "#e0731d", "#14917a", "#b4458f", "#5bb0e5", "#8c7a1c")
GREY = "#9aa3b2"
_INK = "#465063"
_HEAT = LinearSegmentedColormap.from_list("heat", ["#f6f8fc", "#9db8f0", "#2f5fd0", "#101f4d"])
_LABEL_CHARACTERS = 28
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "xcrossnet",
    "svg.image_inline": True,
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c9cfda",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf2",
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
    **dict.fromkeys(["xtick.major.size", "ytick.major.size", "xtick.minor.size"], 0),
}


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: Markup
    legend: Mapping[str, str] = field(default_factory=dict)  # colours by name


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[Any]
    y: Sequence[float]
    error: Sequence[float] | None = None
    style: str = "-o"  # matplotlib's shorthand
    colour: str | None = None


Legend = dict[str, str] | None


def _plot(draw: Callable[Concatenate[Axes, ...], Legend]) -> Callable[..., Plot]:
    """Turn a function that draws on axes into one that takes a title and caption in their place."""

    @wraps(draw)
    def make(title: str, caption: str, *arguments: Any, **options: Any) -> Plot:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
            figure = Figure(figsize=(5.4, 3.2), layout="constrained")
            legend = draw(figure.add_subplot(), *arguments, **options)
            text = io.StringIO()
            blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(text, format="svg", transparent=True, metadata=blank)
        svg = text.getvalue()
        return Plot(title, caption, Markup(svg[svg.index("<svg") :]), legend or {})

    return make


@_plot
def lines(
    axes: Axes,
    series: Sequence[Series],
    x: str,
    y: str,
    *,
    diagonal: bool = False,
    ticks: Sequence[str] = (),
) -> Legend:
    """Draw a line for each series. `ticks` label the x values 0, 1, 2 and so on."""
    legend = {}
    for at, one in enumerate(series):
        colour = legend[one.name] = one.colour or COLOURS[at % len(COLOURS)]
        axes.errorbar(one.x, one.y, one.error, fmt=one.style, color=colour, elinewidth=1, capsize=2)
    if diagonal:
        values = [0, *(value for one in series for value in (*one.x, *one.y))]
        ends = (1.05 * min(values), max(values) * (1 if max(values) == 1 else 1.05))
        axes.plot(ends, ends, color=GREY, linewidth=1, linestyle="--", zorder=1)
        axes.set(xlim=ends, ylim=ends)
    if ticks:
        is_crowded = len(ticks) * max(len(line) for tick in ticks for line in tick.split("\n")) > 64
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
        axes.set_xticks(range(len(ticks)), ticks, **slant)
    elif all(isinstance(value, int) for one in series for value in one.x):
        axes.xaxis.set_major_locator(
            MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
    axes.set(xlabel=label(x, 60), ylabel=label(y, 50))
    return legend if len(legend) > 1 else None


@_plot
def dots(axes: Axes, values: Mapping[str, Sequence[float]], x: str) -> None:
    """Draw a line for each name, with a dot for each value and a mark at their mean."""
    for place, some in enumerate(values.values()):
        axes.plot([min(some), max(some)], [place, place], color=COLOURS[0], alpha=0.25)
        axes.plot(some, [place] * len(some), "o", color=COLOURS[0], alpha=0.55, mew=0, ms=5)
        axes.plot(np.mean(some), place, "|", color="#101f4d", markersize=11, markeredgewidth=2)
    axes.set_yticks(range(len(values)), [label(name) for name in values])
    axes.set(xlabel=x, ylim=(len(values) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    _resize(axes, height=height_for(len(values)))


@_plot
def numbered(axes: Axes, seconds: Sequence[float], scores: Sequence[float], y: str) -> None:
    """Draw points that bear their place in the ranking."""
    for place, point in reversed(list(enumerate(zip(seconds, scores, strict=True), 1))):
        colour = COLOURS[1] if place == 1 else COLOURS[0]
        axes.plot(*point, "o", color=colour, markersize=14, markeredgecolor="white", zorder=3)
        axes.text(*point, str(place), color="white", size=7, ha="center", va="center_baseline")
    if 0 < 10 * min(seconds) < max(seconds):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="training time, seconds", ylabel=y)
    axes.margins(0.08)
    _resize(axes, height=height_for(len(scores)))


@_plot
def heat_map(axes: Axes, names: Sequence[str], values: Sequence[Sequence[float]]) -> None:
    image = axes.imshow(np.array(values), cmap=_HEAT, vmin=0, interpolation="none")
    size, labels = 9 if len(names) <= 20 else 6.5, [label(name) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90, size=size)
    axes.set_yticks(range(len(names)), labels, size=size)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    bar = axes.figure.colorbar(image, shrink=0.6, aspect=30, pad=0.02)
    bar.ax.spines[:].set_visible(False)
    _resize(axes, height=4.8)


def height_for(line_count: int) -> float:
    return max(3.2, 0.7 + 0.21 * line_count)


def label(text: str, most: int = _LABEL_CHARACTERS) -> str:
    """Cut a user's text to fit beside an axis. Tables show it whole."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _resize(axes: Axes, height: float) -> None:
    assert isinstance(axes.figure, Figure)
    axes.figure.set_figheight(height)
