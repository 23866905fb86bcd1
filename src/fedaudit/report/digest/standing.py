"""Each arm with its name, its leaks, and what it costs beside the undefended arm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import JsonValue

from fedaudit.data.naming import listing
from fedaudit.federation.guarantee import Observer
from fedaudit.questions.results import ArmResult, AuditResult, Question
from fedaudit.report.digest.leaks import Leak, leaks_of
from fedaudit.report.figures import setting
from fedaudit.report.words import SEVERITY

UNDEFENDED = "none"


@dataclass(frozen=True, eq=False)
class Standing:
    number: int
    label: str
    arm: ArmResult
    leaks: list[Leak]
    undefended: "Standing | None" = None
    """The arm that differs from this one only in having no defence."""

    def leak(self, question: Question, observer: Observer) -> Leak | None:
        found = (one for one in self.leaks if (one.question, one.observer) == (question, observer))
        return next(found, None)

    @property
    def cost(self) -> float | None:
        """The accuracy lost to the defence."""
        before = self.undefended.arm.accuracy.value if self.undefended else None
        after = self.arm.accuracy.value
        return None if before is None or after is None else before - after

    @property
    def wrecked_below(self) -> float | None:
        """Under this accuracy, over half of what the undefended model gains on guessing is lost."""
        if self.undefended is None or self.undefended.damage:
            return None
        before = self.undefended.arm.accuracy.value
        return None if before is None else (before + (self.arm.guessing_accuracy or 0)) / 2

    @property
    def is_wrecked(self) -> bool:
        accuracy, floor = self.arm.accuracy.value, self.wrecked_below
        return accuracy is not None and floor is not None and accuracy < floor

    @property
    def damage(self) -> str:
        """Why the model is of no use, or nothing if it may be."""
        if self.is_wrecked:
            return "wrecks the model"
        return "no better than guessing" if _only_guesses(self.arm) else ""


def standings_of(result: AuditResult) -> list[Standing]:
    alone = [
        Standing(number, arm_label(result, arm), arm, leaks_of(arm, result.policy))
        for number, arm in enumerate(result.arms, 1)
    ]
    plain = {setting(context_of(one.arm)): one for one in alone if one.arm.defense == UNDEFENDED}
    return [
        one
        if one.arm.defense == UNDEFENDED
        else replace(one, undefended=plain.get(setting(context_of(one.arm))))
        for one in alone
    ]


def in_focus(standings: Sequence[Standing]) -> list[Standing]:
    """The arms that the verdict rests on; with no verdict, the undefended ones."""
    return (
        [one for one in standings if one.arm.decides]
        or [one for one in standings if one.arm.defense == UNDEFENDED]
        or list(standings)
    )


def worst_leak(
    standings: Sequence[Standing], question: Question, observer: Observer
) -> tuple[Leak, Standing] | None:
    def gravity(leak: Leak) -> tuple[int, int, float]:
        return SEVERITY[leak.verdict], leak.level, leak.main.value if leak.main else 0

    found = [(leak, one) for one in standings if (leak := one.leak(question, observer))]
    return max(found, key=lambda pair: gravity(pair[0]), default=None)


def said_of(standings: Sequence[Standing], lines: Callable[[Standing], list[str]]) -> list[str]:
    """Each distinct line once, the commonest first, and with a name unless it is true of all."""
    sources: dict[str, list[str]] = {}
    for one in standings:
        for line in dict.fromkeys(lines(one)):
            sources.setdefault(line, []).append(one.label)
    return [
        line if len(labels) == len(standings) else f"For {listing(labels, 1)}: {line}"
        for line, labels in sorted(sources.items(), key=lambda source: -len(source[1]))
    ]


def arm_label(result: AuditResult, arm: ArmResult) -> str:
    if result.source == "recording" and "site" in arm.settings:
        return setting(arm.settings["site"])
    if arm.settings and not has_defences(result):
        return settings_label(arm.settings)
    name = defense_label(arm)
    return f"{name} ({settings_label(arm.settings)})" if arm.settings else name


def has_defences(result: AuditResult) -> bool:
    return any(arm.defense != UNDEFENDED for arm in result.arms)


def defense_label(arm: ArmResult) -> str:
    return "no defence" if arm.defense == UNDEFENDED else arm.defense


def settings_label(settings: Mapping[str, JsonValue]) -> str:
    """The swept keys, without their tables where that leaves no doubt."""
    short = [key.rpartition(".")[2] for key in settings]
    return ", ".join(
        f"{name if short.count(name) == 1 and name != 'name' else key} {setting(value)}"
        for name, (key, value) in zip(short, settings.items(), strict=True)
    )


def context_of(arm: ArmResult) -> dict[str, JsonValue]:
    """The swept keys that describe the federation and the question, and not the defence."""
    return {key: value for key, value in arm.settings.items() if not key.startswith("defenses")}


def swept_or_set(result: AuditResult, arm: ArmResult, key: str) -> JsonValue:
    """The value in force in this arm of a key such as `unlearning.level`."""
    table, _, name = key.partition(".")
    written = result.provenance.spec.get(table)
    return arm.settings.get(key, written.get(name) if isinstance(written, dict) else None)


def _only_guesses(arm: ArmResult) -> bool:
    low, guessing = arm.accuracy.low, arm.guessing_accuracy
    return low is not None and guessing is not None and low <= guessing
