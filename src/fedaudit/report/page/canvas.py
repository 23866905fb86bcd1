"""Matplotlib, set up to make SVG that can stand in a page: the same each time, with text as text.

Series differ in their markers and dashes as well as their colours, to survive a grey printer.
"""

import io
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D, Bbox, IdentityTransform

from fedaudit.report.escaping import printable

INK, SOFT, RED = "#1b222b", "#525c69", "#a8201a"
_COLOURS = ("#2b333d", "#0072b2", "#d55e00", "#008a65", "#b4578c", "#b07a00", "#3d9ad1", "#6f4bb0")
_DASHES = ((), (7, 3), (2, 2.5), (9, 3, 2, 3), (), (4, 3), (12, 3), (2, 2.5, 2, 6))
_MARKERS = "os^dvP>"  # Seven, so that with eight colours 56 series all differ.
_WIDTH, _TOP, _RIGHT, _BOTTOM, _LETTER = 420, 12, 22, 42, 7
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.family": "DejaVu Sans",
    "font.size": 12,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titley": 1,  # Spares a search for where a title would fit.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e9ecf0",
    "lines.scale_dashes": False,
    "xtick.bottom": False,
    "ytick.left": False,
    **dict.fromkeys(("xtick.major.pad", "ytick.major.pad"), 2),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), SOFT),
}


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: dict[float, str]
    low: float
    high: float
    is_log: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart in SVG. Its title, legend and caption are HTML, so long names wrap on a phone."""

    title: str
    svg: Markup
    legend: list[dict[str, object]]
    caption: str


def number_axis(
    label: str, values: Iterable[float], *, is_log: bool = False, is_percentage: bool = False
) -> Axis:
    """Return an axis between round numbers. The values are finite, and positive on a log axis."""
    shown = list(values) or [1.0]
    low, high = min(shown), max(shown)
    if is_log:
        first = math.floor(round(math.log10(low), 9))
        last = max(math.ceil(round(math.log10(high), 9)), first + 1)
        ticks = [10.0**power for power in range(last, first - 1, -math.ceil((last - first) / 5))]
        low, high = 10.0**first, 10.0**last
    else:
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-12):
            margin = abs(low) / 10 if abs(low) > 1e-11 else 1
            low, high = low - margin, high + margin
        is_whole = all(value == int(value) for value in shown) and high - low >= 2
        ticks = list(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_whole).tick_values(low, high))
        low, high = ticks[0], ticks[-1]
    texts = (f"{100 * at:g}%" if is_percentage else f"{at + 0.0:,g}" for at in ticks)
    return Axis(label, dict(zip(ticks, texts, strict=True)), low, high, is_log)


def shortened(text: str, letters: int) -> str:
    text = printable(text)
    return text if len(text) <= letters else f"{text[: letters - 1]}…"


def colour(series: int) -> str:
    return _COLOURS[series % len(_COLOURS)]


class Canvas:
    """Draws a page's charts in turn on one `Axes`, which is twice as fast as a new one for each."""

    def __init__(self) -> None:
        self._figure = Figure(dpi=72, frameon=False)
        FigureCanvasSVG(self._figure)  # Attaches itself, so that `savefig` need not make one.
        self.axes = self._figure.add_axes((0, 0, 1, 1), gid="plot_0")
        self._drawn = 0

    def start(self, x: Axis, y: Axis, height: float = 290) -> None:
        """Begin a chart, which `finish` returns. Sizes are in pixels of a chart 420 wide."""
        axes, left = self.axes, 30 + _LETTER * max(map(len, y.ticks.values()), default=0)
        for artist in (*axes.lines, *axes.collections, *axes.patches, *axes.texts):
            artist.remove()
        self._figure.set_size_inches(_WIDTH / 72, height / 72)
        frame = Bbox.from_extents(left, _BOTTOM, _WIDTH - _RIGHT, height - _TOP)
        axes.set_position(frame.transformed(self._figure.transFigure.inverted()))
        axes.set(xlim=(1, 10), ylim=(1, 10))  # The last chart's limits may not suit a log scale.
        axes.set(xscale="log" if x.is_log else "linear", yscale="log" if y.is_log else "linear")
        for axis, own, room in ((axes.xaxis, x, frame.width + 30), (axes.yaxis, y, height - 30)):
            axis.set_ticks(list(own.ticks), list(own.ticks.values()))
            axis.set_label_text(shortened(own.label, int(room / _LETTER)), color=INK)
        axes.minorticks_off()
        axes.set(xlim=(x.low, x.high), ylim=(y.low, y.high))
        axes.xaxis.set_label_coords(0.5, -24 / frame.height)
        axes.yaxis.set_label_coords((16 - left) / frame.width, 0.5)
        self._taken: list[Bbox] = []
        self._tips: dict[str, Sequence[str]] = {}
        self._legend: list[dict[str, object]] = []

    def tag(self, artist: Artist, kind: str, tips: Sequence[str] = ()) -> None:
        """Give an artist a class in the SVG, and each of its shapes a tooltip."""
        artist.set_gid(gid := f"{kind}_{len(self._tips)}")
        self._tips[gid] = tips

    def line(self, series: int, xs: Any, ys: Any) -> None:
        dashes = _DASHES[series % len(_DASHES)]
        self.tag(self.axes.plot(xs, ys, color=colour(series), dashes=dashes, lw=1.7)[0], "line")

    def markers(
        self, series: int, xs: Any, ys: Any, tips: Sequence[str] = (), *, is_hollow: bool = False
    ) -> None:
        marker, fill = _MARKERS[series % len(_MARKERS)], "white" if is_hollow else colour(series)
        (drawn,) = self.axes.plot(xs, ys, marker, ms=6.5, mfc=fill, mec=colour(series), zorder=3)
        self.tag(drawn, "hollow" if is_hollow else "markers", tips)
        centres = self.axes.transData.transform(drawn.get_xydata())
        self._taken += [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in centres]

    def rule(self, xs: Sequence[float], ys: Sequence[float], text: str, is_limit: bool) -> None:
        """Draw a line to read the series against: the policy's limit, or else the chance level."""
        self.axes.plot(xs, ys, "-" if is_limit else ":", color=RED if is_limit else SOFT, lw=1.2)
        self.note(zip(xs, ys, strict=True), text)

    def note(self, points: Iterable[tuple[float, float]], text: str, color: str = SOFT) -> None:
        """Write beside the first of the points that has room on any side, or else nowhere."""
        text, frame = printable(text), self.axes.bbox
        width = len(text) * _LETTER * 0.9
        for x, y in map(self.axes.transData.transform, points if text else ()):
            for dx, dy in ((5, 6), (-5, 6), (5, -15), (-5, -15)):
                box = Bbox.from_bounds(x + dx - width * (dx < 0), y + dy, width, 9)
                fits = frame.x0 <= box.x0 <= _WIDTH - width and frame.y0 <= box.y0 <= frame.y1
                if fits and not box.count_overlaps(self._taken):
                    self._taken.append(box)
                    drawn = self.axes.text(x + dx, y + dy, text, c=color, size=11)
                    drawn.set(ha="right" if dx < 0 else "left", transform=IdentityTransform())
                    self.tag(drawn, "note")
                    return

    def legend(self, series: int, name: str, *, has_line: bool = True) -> None:
        marker = MarkerStyle(_MARKERS[series % len(_MARKERS)])
        size = marker.get_transform() + Affine2D().scale(7.5, -7.5).translate(18, 6)
        outline = " ".join(f"{at:.1f}" for at in np.ravel(marker.get_path().to_polygons(size)[0]))
        dashes = " ".join(map(str, _DASHES[series % len(_DASHES)])) or "none"
        key = {"name": name, "colour": colour(series), "marker": outline}
        self._legend.append({**key, "dashes": dashes if has_line else None})

    def finish(self, title: str, caption: str = "") -> Chart:
        for artist in self.axes.findobj():
            artist.set_clip_on(False)  # Nothing lies outside the frame, and markers may lie on it.
        self._drawn += 1
        mpl.rcParams["svg.hashsalt"] = str(self._drawn)  # Ids are then fixed, and unique in a page.
        text = io.StringIO()
        self._figure.savefig(text, format="svg", metadata={"Date": None})
        root = ElementTree.fromstring(text.getvalue())
        figure = root.findall("{*}g")[0]
        # A page needs no namespaces, and Matplotlib's ids for groups would repeat in it.
        for element in list(figure.iter()):
            element.tag, element.tail = element.tag.rpartition("}")[2], None
            element.attrib = {key.rpartition("}")[2]: at for key, at in element.attrib.items()}
            if element.tag == "g" and (gid := element.attrib.pop("id", None)):
                element.set("class", gid.rpartition("_")[0])
                shapes = element.findall(".//{*}use") or element.findall("{*}path")
                for shape, tip in zip(shapes, self._tips.get(gid, ()), strict=False):
                    ElementTree.SubElement(shape, "title").text = printable(tip)
        opening = Markup('<svg class="chart" viewBox="{}" role="img" aria-label="{}">').format(
            root.get("viewBox"),
            f"{printable(title)}: {self.axes.get_ylabel()} against {self.axes.get_xlabel()}",
        )
        svg = opening + Markup(f"{ElementTree.tostring(figure, 'unicode')}</svg>")
        return Chart(title, svg, self._legend, caption)


@contextmanager
def drawing() -> Iterator[Canvas]:
    """Yield a canvas that ignores the user's Matplotlib settings, and leaves them as they were."""
    with mpl.rc_context(), warnings.catch_warnings():
        # The browser draws the text with its own fonts. Matplotlib's only measures it.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        yield Canvas()
