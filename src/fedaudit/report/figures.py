"""Numbers as a report prints them."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

from fedaudit.support.estimate import Estimate

MISSING = "–"


@dataclass(frozen=True)
class Style:
    """How one kind of figure is printed."""

    decimals: int = 2
    scale: int = 1
    suffix: str = ""

    def value(self, value: float | None) -> str:
        return MISSING if value is None else self._digits(value) + self.suffix

    def point(self, estimate: Estimate) -> str:
        """The value, or for a one-sided estimate its bound."""
        if estimate.low is not None and estimate.high is None:
            return f"≥ {self._digits(estimate.low, math.floor)}{self.suffix}"
        return self.value(estimate.value)

    def interval(self, estimate: Estimate) -> str:
        if estimate.low is None or estimate.high is None:
            return "" if estimate.needs is None else f"needs {estimate.needs:,}"
        return f"{self._digits(estimate.low)} to {self._digits(estimate.high)}"

    def whole(self, estimate: Estimate) -> str:
        """As in `0.65 (0.62 to 0.68)`."""
        value, interval = self.point(estimate), self.interval(estimate)
        return f"{value} ({interval})" if interval else value

    def _digits(self, value: float, rounding: Callable[[float], int] = round) -> str:
        if abs(value) >= 1e6:
            return number(value * self.scale)
        steps = rounding(round(value * self.scale * 10**self.decimals, 6))
        return f"{steps / 10**self.decimals:,.{self.decimals}f}"


DECIMAL = Style()
PERCENT = Style(1, 100, "%")
POINTS = Style(1, 100)


def of_100(estimate: Estimate) -> str:
    """In whole numbers, unless rounding would turn few into none, or nearly all into all."""
    value = estimate.value or 0
    return (POINTS if 0 < value < 0.005 or 0.995 <= value < 1 else Style(0, 100)).whole(estimate)


def number(value: float) -> str:
    """Any number, to three significant digits unless it is whole."""
    if isinstance(value, int) or 999.5 <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value + 0.0:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def fitting_style(estimate: Estimate) -> Style:
    """For a figure of unknown kind: three digits of its largest part."""
    size = max(abs(part or 0) for part in (estimate.value, estimate.low, estimate.high))
    decimals = 2 - math.floor(math.log10(size)) if size and size != 1 else 3
    return Style(min(max(decimals, 0), 9))


def setting(value: object) -> str:
    """The value of a key of the spec, exactly."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
