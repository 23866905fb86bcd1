"""One condition that a verdict rests on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from fedaudit.federation.guarantee import OBSERVERS, Observer
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Flag, Judgement
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import CheckKind
from fedaudit.sources.settings import SourceKind

Waiver = Literal["never", "ledger", "proof"]
"""Which proof settles what a failure leaves in doubt: none, one from the site's ledger, or any."""
Failures = Iterable[str | Flag]
"""A message for each way in which a check fails, or a flag where it affects fewer cells."""


@dataclass(frozen=True)
class Check:
    """One condition of a verdict. With neither `before` nor `after`, the games flag its fault."""

    id: str
    kind: CheckKind
    condition: str
    """What has to be true, as a sentence for the manual and the report."""
    waiver: Waiver = "never"
    before: Callable[[Arm], Failures] | None = None
    """Tests it before any attack runs."""
    after: Callable[[Arm, Judgement], Failures] | None = None
    """Tests it on what the games found."""
    about: tuple[str, ...] | Literal["records", "all"] = "all"
    """The questions that a failure affects: those named, those about single records, or all."""
    observer: Observer = "outsider"
    """The weakest observer that a failure affects."""
    not_for: Mapping[SourceKind, str] = field(default_factory=dict)
    """The sources to which it does not apply, each with the reason."""
    always_shown: bool = False
    """Whether a failure stands beside the verdict even where a proof waives it."""

    def concerns(self, question: str) -> bool:
        """Tell whether a failure can affect this question."""
        if self.about == "records":
            return QUESTIONS[question].secret == "record"
        return self.about == "all" or question in self.about

    def affects(self, flag: Flag, question: str, observer: Observer) -> bool:
        """Tell whether this failure affects a question for an observer."""
        is_on_it = flag.question == question if flag.question else self.concerns(question)
        return is_on_it and OBSERVERS.index(observer) >= OBSERVERS.index(
            flag.observer or self.observer
        )

    def flags(self, failures: Failures) -> list[Flag]:
        return [Flag(self.id, one) if isinstance(one, str) else one for one in failures]


def unless_simulated(reason: str) -> dict[SourceKind, str]:
    """Return the `not_for` of a check that applies to a simulation alone."""
    return {"recording": reason, "model": reason}
