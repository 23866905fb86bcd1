"""Numbers and words as a report prints them."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fedaudit.questions.question import Metric, Question
from fedaudit.questions.results import Verdict
from fedaudit.support.estimate import Estimate

MISSING = "–"
_ID_WORDS = ("id", "no", "nr", "nbr", "num", "number", "key", "code", "uid", "uuid", "identifier")
OBSERVER_VIEWS = {
    "outsider": "can only use the finished model",
    "participant": "also receives the model in training",
    "server": "also receives what the sites send",
    "malicious-server": "also alters the model that it sends",
}
SEVERITY: dict[Verdict | None, int] = {None: 0, "pass": 1, "inconclusive": 2, "fail": 3}
AGAINST_POLICY: dict[Verdict, str] = {
    "pass": "within the policy",
    "fail": "beyond the policy",
    "inconclusive": "policy undecided",
}
VERDICT_SIGNS: dict[Verdict, str] = {"pass": "✓", "fail": "✕", "inconclusive": "?"}


@dataclass(frozen=True)
class Style:
    """How one kind of figure is printed."""

    decimals: int = 2
    scale: int = 1
    suffix: str = ""

    def value(self, value: float | None) -> str:
        return MISSING if value is None else self._digits(value) + self.suffix

    def point(self, estimate: Estimate) -> str:
        """Return the value or, for a one-sided estimate, its bound."""
        if estimate.low is not None and estimate.high is None:
            return f"≥ {self._digits(estimate.low, math.floor)}{self.suffix}"
        return self.value(estimate.value)

    def interval(self, estimate: Estimate) -> str:
        if estimate.low is None or estimate.high is None:
            return "" if estimate.needs is None else f"needs {estimate.needs:,}"
        return f"{self._digits(estimate.low)} to {self._digits(estimate.high)}"

    def whole(self, estimate: Estimate) -> str:
        """Return the value with its interval, as in `0.65 (0.62 to 0.68)`."""
        value, interval = self.point(estimate), self.interval(estimate)
        return f"{value} ({interval})" if interval else value

    def difference(self, value: float) -> str:
        return f"{self._digits(value)} points" if self.suffix == "%" else self._digits(value)

    def _digits(self, value: float, rounding: Callable[[float], int] = round) -> str:
        if abs(value) >= 1e6:
            return number(value * self.scale)
        steps = rounding(round(value * self.scale * 10**self.decimals, 6))
        return f"{steps / 10**self.decimals:,.{self.decimals}f}"


PERCENT = Style(1, 100, "%")


def style_of(metric: Metric) -> Style:
    return Style(metric.decimals, 100, "%") if metric.is_percentage else Style(metric.decimals)


def bound_note(bound: float | None, metric: Metric) -> str:
    """Say what no attack can exceed on a metric, rounded up. Without a bound, say nothing."""
    if bound is None:
        return ""
    style = style_of(metric)
    steps = style.scale * 10**style.decimals
    return f"proven at most {style.value(math.ceil(round(bound * steps, 6)) / steps)}"


def of_100(estimate: Estimate) -> str:
    """Write a share as a number out of 100, with a decimal if it would round to 0 or to 100."""
    value = estimate.value or 0
    return Style(int(0 < value < 0.005 or 0.995 <= value < 1), 100).whole(estimate)


def number(value: float) -> str:
    """Write any number to three significant digits, unless it is whole."""
    if isinstance(value, int) or 999.5 <= abs(value) < 1e9:
        return f"{round(value):,}"
    return f"{value + 0.0:.3g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def fitting_style(estimate: Estimate) -> Style:
    """Return a style for a figure of unknown kind: three digits of its largest part."""
    size = max(abs(part or 0) for part in (estimate.value, estimate.low, estimate.high))
    decimals = 2 - math.floor(math.log10(size)) if size and size != 1 else 3
    return Style(min(max(decimals, 0), 9))


def setting(value: object) -> str:
    """Write the value of a key of the spec, exactly."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def without_nulls(value: Any) -> Any:
    """Return the value without the keys that are not set, since TOML has no null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return ["null" if item is None else without_nulls(item) for item in value]
    return value


def evidence_words(level: str) -> str:
    """Return a level of evidence as words, such as `No leak found`."""
    return level.replace("-", " ").capitalize()


def observer_name(observer: str) -> str:
    article = {"outsider": "an", "participant": "a", "malicious-server": "a"}.get(observer, "the")
    return f"{article} {observer.replace('-', ' ')}"


def asking(question: Question, group_name: str | None) -> str:
    return question.wording.replace("{unit}", person_noun(group_name))


def unit_noun(unit: str, group_name: str | None) -> str:
    return group_noun(group_name) if unit == "group" else unit


def group_noun(group_name: str | None) -> str:
    """Return what a column of ids counts: `PatientID`, `patient_nbr` and `MRN` count patients."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.]", " ", group_name or "").lower().strip()
    if re.search(r"\b(patient|pat\b|patid|pid\b|pt\b|mrn\b)", spaced):
        return "patient"
    noun = re.sub(rf"(^|[ -]+)({'|'.join(_ID_WORDS)})$", "", spaced)
    return noun if len(noun) > 3 else "group"


def person_noun(group_name: str | None) -> str:
    """Return the unit that a report is about: the user's word for a group, or else a record."""
    return group_noun(group_name) if group_name else "record"


def many(noun: str) -> str:
    if noun.endswith("s"):
        return f"{noun}es" if noun.endswith("ss") else noun
    return re.sub(r"([^aeiou])y$", r"\1ie", noun) + "s"


def joined(items: Iterable[str], last: str = "and") -> str:
    *most, final = list(items) or [""]
    return f"{', '.join(most)} {last} {final}" if most else final


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def sentence(text: str) -> str:
    """Add a full stop if there is none. The first letter stays, since it may begin a name."""
    return text if text.endswith((".", "?", "!")) else f"{text}."


def first_few(lines: Sequence[str], shown: int = 4, rest: str = "in report.html") -> list[str]:
    """Return the first lines, and one that counts the others and says that they are `rest`."""
    if len(lines) <= shown + 1:
        return list(lines)
    return [*lines[:shown], f"And {len(lines) - shown:,} more, {rest}."]
