"""Each arm with its label, its leaks, and what it costs beside the undefended arm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import JsonValue

from fedaudit.audit.evidence import LEVELS, Leak, leaks_of
from fedaudit.audit.measurements import questions_in
from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.question import Question
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import ArmResult, AuditResult, Control
from fedaudit.report.formatting import PERCENT, SEVERITY, Style, fitting_style, setting
from fedaudit.support.estimate import Estimate

UNDEFENDED = "none"


@dataclass(frozen=True)
class Utility:
    """The figure that defences are ranked by."""

    id: str
    name: str
    """As it reads within a sentence."""
    estimate: Estimate
    guessing: float | None
    style: Style
    sign: int = 1
    """−1 where a lower figure means a better model."""

    def __str__(self) -> str:
        return self.style.whole(self.estimate)

    @property
    def worsens(self) -> str:
        return "falls" if self.sign > 0 else "rises"

    def is_worse(self, value: float | None, than: float | None) -> bool:
        return value is not None and than is not None and self.sign * value < self.sign * than

    @property
    def worst_and_best(self) -> tuple[float | None, float | None]:
        """The ends of the interval."""
        low, high = self.estimate.low, self.estimate.high
        return (low, high) if self.sign > 0 else (high, low)


def utility_of(arm: ArmResult) -> Utility:
    """Return the figure that ranks an arm. No other place in a report chooses it."""
    if (figure := arm.utility) is None:
        accuracy = arm.accuracy or Estimate(None, None, None)
        return Utility("accuracy", "accuracy", accuracy, arm.guessing_accuracy, PERCENT)
    style = PERCENT if figure.is_percentage else fitting_style(figure.estimate)
    sign = 1 if figure.higher_is_better else -1
    return Utility(figure.name, figure.title, figure.estimate, figure.chance, style, sign)


@dataclass(frozen=True, eq=False)
class ArmSummary:
    number: int
    label: str
    arm: ArmResult
    utility: Utility
    leaks: list[Leak]
    undefended: "ArmSummary | None" = None
    """The arm that differs from this one only in having no defence."""

    def leak(self, question: Question, observer: Observer) -> Leak | None:
        own = (leak for leak in self.leaks if leak.question is question)
        return next((leak for leak in own if leak.observer == observer), None)

    @property
    def cost(self) -> float | None:
        """The utility lost to the defence."""
        before = self.undefended.utility.estimate.value if self.undefended else None
        after = self.utility.estimate.value
        return None if before is None or after is None else self.utility.sign * (before - after)

    @property
    def wrecked_below(self) -> float | None:
        """The utility that lies halfway between the undefended model's and that of guessing."""
        if self.undefended is None or self.undefended.damage:
            return None
        before = self.undefended.utility.estimate.value
        if before is None or self.utility.guessing is None:
            return before and before - self.utility.sign * abs(before) / 2
        return (before + self.utility.guessing) / 2

    @property
    def is_wrecked(self) -> bool:
        return self.utility.is_worse(self.utility.estimate.value, self.wrecked_below)

    @property
    def damage(self) -> str:
        """Why the model is of no use, or nothing if it may be."""
        if self.is_wrecked:
            return "wrecks the model"
        worst, guessing = self.utility.worst_and_best[0], self.utility.guessing
        is_known = worst is not None and guessing is not None
        is_guessing = is_known and not self.utility.is_worse(guessing, worst)
        return "no better than guessing" if is_guessing else ""


Arms = Sequence[ArmSummary]


def summarise_arms(result: AuditResult) -> list[ArmSummary]:
    questions, policy = questions_in(result), result.policy
    arms = [
        ArmSummary(
            n, arm_label(result, arm), arm, utility_of(arm), leaks_of(arm, questions, policy)
        )
        for n, arm in enumerate(result.arms, 1)
    ]
    plain = {setting(context_of(one.arm)): one for one in arms if one.arm.defense == UNDEFENDED}
    return [
        one
        if one.arm.defense == UNDEFENDED
        else replace(one, undefended=plain.get(setting(context_of(one.arm))))
        for one in arms
    ]


def deciding_arms(arms: Arms) -> Arms:
    """Return the arms that the verdict rests on, or with no verdict the undefended ones."""
    undefended = [one for one in arms if one.arm.defense == UNDEFENDED]
    return [one for one in arms if one.arm.decides] or undefended or arms


def is_proven(arms: Arms) -> bool:
    """Tell whether a guarantee keeps every judged cell of these arms within the limits."""
    answers = {leak.answer for one in arms for leak in one.leaks if leak.verdict}
    return answers == {"proven"} and all(one.arm.verdict == "pass" for one in arms)


def failed_controls(arm: ArmResult) -> list[Control]:
    """Return the controls that did not hold, unless a proof has made them needless."""
    waived = {check.id for check in arm.checks if check.outcome == "waived"}
    return [
        c for c in arm.controls if not c.held and (c.check or f"{c.kind}-control") not in waived
    ]


def questions_asked(arms: Arms) -> list[Question]:
    asked = {leak.question.name: leak.question for one in arms for leak in one.leaks}
    return [asked[name] for name in dict.fromkeys([*QUESTIONS, *asked]) if name in asked]


def observers_shown(arms: Arms) -> list[Observer]:
    """Return the observers up to the server, and any stronger one who was audited."""
    audited = {leak.observer for one in arms for leak in one.leaks}
    usual = OBSERVERS[: OBSERVERS.index("server") + 1]
    return [observer for observer in OBSERVERS if observer in usual or observer in audited]


def worst_leak(
    arms: Arms, question: Question, observer: Observer
) -> tuple[Leak, ArmSummary] | None:
    def severity(leak: Leak) -> tuple[int, bool, int, float]:
        is_unproven, value = leak.answer != "proven", leak.main.value if leak.main else 0
        return SEVERITY[leak.verdict], is_unproven, LEVELS.index(leak.level), value

    found = [(leak, one) for one in arms if (leak := one.leak(question, observer))]
    return max(found, key=lambda pair: severity(pair[0]), default=None)


def merged_lines(arms: Arms, lines: Callable[[ArmSummary], list[str]]) -> list[str]:
    """Give each line once, the commonest first, and name its arms unless it is true of all."""
    sources: dict[str, list[str]] = {}
    for one in arms:
        for line in dict.fromkeys(lines(one)):
            sources.setdefault(line, []).append(one.label)
    return [
        line if len(labels) == len(arms) else f"For {listing(labels, 1)}: {line}"
        for line, labels in sorted(sources.items(), key=lambda source: -len(source[1]))
    ]


def arm_label(result: AuditResult, arm: ArmResult) -> str:
    if result.source == "recording" and "site" in arm.settings:
        return setting(arm.settings["site"])
    if arm.settings and not has_defenses(result):
        return settings_label(arm.settings)
    name = defense_label(arm)
    return f"{name} ({settings_label(arm.settings)})" if arm.settings else name


def has_defenses(result: AuditResult) -> bool:
    return any(arm.defense != UNDEFENDED for arm in result.arms)


def defense_label(arm: ArmResult) -> str:
    return "no defence" if arm.defense == UNDEFENDED else arm.defense


def settings_label(settings: Mapping[str, JsonValue]) -> str:
    """Describe the swept keys, without their tables where that leaves no doubt."""
    short = [key.rpartition(".")[2] for key in settings]
    return ", ".join(
        f"{name if short.count(name) == 1 and name != 'name' else key} {setting(value)}"
        for name, (key, value) in zip(short, settings.items(), strict=True)
    )


def context_of(arm: ArmResult) -> dict[str, JsonValue]:
    """Return the swept keys that describe the federation and the question, and not the defence."""
    return {key: value for key, value in arm.settings.items() if not key.startswith("defenses")}
