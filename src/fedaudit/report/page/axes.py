"""An axis: where a value lies along it, and where its ticks go."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_TICKS = 5


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_log: bool = False

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end, and never beyond them."""
        value = min(max(value, self.low), self.high)
        if self.is_log:
            start = math.log10(self.low)
            return (math.log10(value) - start) / (math.log10(self.high) - start)
        return (value - self.low) / (self.high - self.low)

    def can_show(self, value: float | None) -> bool:
        return value is not None and (value > 0 or not self.is_log)


def tick_text(value: float) -> str:
    text = f"{value + 0.0:,.6g}" if abs(value) < 1e5 else f"{value:.3g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def percent_text(value: float) -> str:
    return f"{tick_text(100 * value)}%"


def linear_axis(
    label: str, values: Iterable[float], text: Callable[[float], str] = tick_text
) -> Axis:
    """From a round number to a round number, with whole ticks if the values are whole."""
    # A diverged loss may be so large that differences of it overflow.
    shown = [min(max(value, -1e300), 1e300) for value in values] or [0.0, 1.0]
    low, high = min(shown), max(shown)
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-300):
        margin = abs(low) / 10 if abs(low) > 1e-200 else 1.0
        low, high = low - margin, high + margin
    rough = (high - low) / _TICKS
    if high - low >= 2 and all(value == int(value) for value in shown):
        rough = max(rough, 1)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * 0.8)
    first, last = math.floor(round(low / step, 9)), math.ceil(round(high / step, 9))
    ticks = [(count * step, text(count * step)) for count in range(first, last + 1)]
    return Axis(label, first * step, last * step, ticks)


def log_axis(label: str, values: Iterable[float], text: Callable[[float], str] = tick_text) -> Axis:
    """Over whole powers of ten. Values that are not positive have no place on it."""
    powers = [min(max(math.log10(value), -300), 300) for value in values if value > 0] or [0.0]
    first = math.floor(round(min(powers), 9))
    last = max(math.ceil(round(max(powers), 9)), first + 1)
    marks = range(last, first - 1, -math.ceil((last - first) / _TICKS))
    return Axis(label, 10.0**first, 10.0**last, [(10.0**at, text(10.0**at)) for at in marks], True)


def named_axis(label: str, names: Sequence[str], most: int) -> Axis:
    """The name at index i stands at i. At most `most` of them are written out."""
    every = max(math.ceil(len(names) / most), 1)
    return Axis(label, -0.5, max(len(names), 1) - 0.5, list(enumerate(names))[::every])
