"""A chart as paths and labels, which a template writes out as SVG.

Drawing it here takes a millisecond, where importing a plotting library takes a second. Series
differ in their markers and dashes as well as their colours, so that they survive a grey printer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fedaudit.report.escaping import printable
from fedaudit.report.page.axes import Axis

XY = tuple[float, float]
WIDTH = 420
_TOP, _RIGHT, _BELOW = 12, 18, 42
_LETTER, _LINE = 6.4, 12
_NAME_LETTER = 7.5
_STYLES = 8
# Each starts at its centre. There are seven, so that with eight styles 56 series all differ.
_MARKERS = (
    "m-3.6 0a3.6 3.6 0 1 0 7.2 0a3.6 3.6 0 1 0-7.2 0",
    "m-3.3-3.3h6.6v6.6h-6.6z",
    "m0-4.6l4.4 7.8h-8.8z",
    "m0-4.8l4.4 4.8-4.4 4.8-4.4-4.8z",
    "m0 4.6l4.4-7.8h-8.8z",
    "m-1.5-4.5h3v3h3v3h-3v3h-3v-3h-3v-3h3z",
    "m4.6 0l-7.8 4.4v-8.8z",
)


@dataclass(frozen=True)
class Shape:
    classes: str
    path: str
    tip: str = ""


@dataclass(frozen=True)
class Label:
    x: float
    y: float
    text: str
    classes: str


@dataclass(frozen=True)
class Key:
    """An entry of the legend."""

    name: str
    style: str
    marker: str
    has_line: bool


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    caption: str = ""
    height: float = 290
    left: float = 58
    shapes: list[Shape] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    keys: list[Key] = field(default_factory=list)
    _taken: list[tuple[float, float, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.right, self.top, self.bottom = WIDTH - _RIGHT, _TOP, self.height - _BELOW
        for value, text in self.x.ticks:
            self._stroke("mesh", [(value, self.y.low), (value, self.y.high)])
            self._write(self._across(value), self.bottom + 16, text, "middle")
        for value, text in self.y.ticks:
            self._stroke("mesh", [(self.x.low, value), (self.x.high, value)])
            self._write(self.left - 6, self._down(value) + 4, text, "end")
        self.shapes.append(Shape("frame", f"M{self.left} {_TOP}V{self.bottom}H{self.right}"))
        middle = (self.left + self.right) / 2
        x_name = _fitted(self.x.label, 2 * (WIDTH - middle))
        self._write(middle, self.height - 7, x_name, "middle name")
        self.y_name = _fitted(self.y.label, self.top + self.bottom)

    def line(self, series: int, points: Sequence[XY]) -> None:
        self._stroke(f"line {_style(series)}", points)

    def band(self, series: int, lower: Sequence[XY], upper: Sequence[XY]) -> None:
        self._stroke(f"band {_style(series)}", [*lower, *reversed(upper)])

    def whisker(self, series: int, start: XY, end: XY) -> None:
        self._stroke(f"whisker {_style(series)}", [start, end])

    def marker(self, series: int, point: XY, tip: str = "", *, is_hollow: bool = False) -> None:
        path = f"M{self._at(point)}{_MARKERS[series % len(_MARKERS)]}"
        self.shapes.append(Shape(f"marker {_style(series)}{' hollow' * is_hollow}", path, tip))
        x, y = self._across(point[0]), self._down(point[1])
        self._taken.append((x - 4, x + 4, y + 4))

    def bar(self, series: int, corner: XY, opposite: XY, tip: str, *, is_marked: bool) -> None:
        self.box(f"bar {_style(series)}{' marked' * is_marked}", corner, opposite, tip)

    def box(self, classes: str, corner: XY, opposite: XY, tip: str = "") -> None:
        across, down = self._across(opposite[0]), self._down(opposite[1])
        path = f"M{self._at(corner)}H{across}V{down}H{self._across(corner[0])}z"
        self.shapes.append(Shape(classes, path, tip))

    def rule(self, classes: str, start: XY, end: XY, text: str = "") -> None:
        """A line to read the series against, such as the chance level."""
        self._stroke(f"rule {classes}", [start, end])
        if not self.note(start, text):
            self.note(end, text)

    def note(self, point: XY, text: str, classes: str = "") -> bool:
        """Write beside the point, and say whether there was room on any side."""
        x, y, width = self._across(point[0]), self._down(point[1]), len(text) * _LETTER
        places = [(start, y + down) for down in (-6, 15) for start in (x + 5, x - 5 - width)]
        for start, base in places if text else ():
            is_inside = self.left <= start <= WIDTH - width and _LINE <= base <= self.bottom
            if is_inside and not any(
                start < last and first < start + width and abs(base - other) < _LINE - 2
                for first, last, other in self._taken
            ):
                self._taken.append((start, start + width, base))
                self._write(start, base, text, f"aside {classes}")
                return True
        return False

    def key(self, series: int, name: str, *, has_line: bool = True) -> None:
        self.keys.append(Key(name, _style(series), _MARKERS[series % len(_MARKERS)], has_line))

    def _stroke(self, classes: str, points: Sequence[XY]) -> None:
        if len(points) > 1:
            self.shapes.append(Shape(classes, "M" + " ".join(map(self._at, points))))

    def _write(self, x: float, y: float, text: str, classes: str) -> None:
        self.labels.append(Label(round(x, 1), round(y, 1), text, classes))

    def _at(self, point: XY) -> str:
        return f"{self._across(point[0]):g} {self._down(point[1]):g}"

    def _across(self, value: float) -> float:
        return round(self.left + self.x.share(value) * (self.right - self.left), 1)

    def _down(self, value: float) -> float:
        return round(self.bottom - self.y.share(value) * (self.bottom - self.top), 1)


def shortened(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[: letters - 1]}…"


def _fitted(name: str, room: float) -> str:
    return shortened(printable(name), int(room / _NAME_LETTER))


def _style(series: int) -> str:
    return f"s{series % _STYLES}"
