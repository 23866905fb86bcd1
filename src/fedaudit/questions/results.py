"""What an audit found, as `report.json` holds it. No part of it names a record."""

from typing import Literal

from pydantic import Field, JsonValue

from fedaudit.federation.guarantee import Guarantee, Observer
from fedaudit.sources.settings import SourceKind
from fedaudit.support.estimate import Estimate
from fedaudit.support.exhibits import Exhibit, Plain, Plot, Table

Question = str
"""The name of a question, registered or not."""
Verdict = Literal["pass", "fail", "inconclusive"]
CheckKind = Literal["not-what-ran", "weak-attacks", "unseen-leak", "note"]
Answer = Literal[
    "beyond-limit",
    "leak-unsettled",
    "leak-within-limit",
    "leak-unjudged",
    "proven",
    "epsilon-accepted",
    "not-broken",
    "within-limit",
    "partly-tested",
    "cannot-tell",
    "not-tested",
]
EvidenceLevel = Literal[
    "no-leak-found",
    "partly-tested",
    "not-tested",
    "no-chance-level-known",
    "too-few-samples-to-tell",
    "possible-leak",
    "leak-found",
]
"""How much evidence there is of a leak, from the least worrying to the most."""


class Part(Plain):
    """The figures for some of the candidates: one client's, one class's, or whole groups."""

    name: str
    metrics: dict[str, Estimate]
    members: int | None = None
    non_members: int | None = None
    vantage: str | None = None
    """For a client that is attacked from several places, the worst: `from client 2`."""
    of_groups: bool = False
    """Whether a client's figures are for its whole groups, which leak more than its records."""

    @property
    def label(self) -> str:
        groups = "whole groups" if self.of_groups else None
        return ", ".join(filter(None, (self.name, self.vantage, groups)))


class RocCurve(Plain):
    fpr: list[float]
    tpr: list[float]


class Finding(Plain):
    """What one attack achieved."""

    question: Question
    observer: Observer
    """The weakest observer who can run it. Every stronger one can too."""
    attack: str
    target: str | None = None
    """The client asked about, for participation."""
    metrics: dict[str, Estimate] = Field(default_factory=dict)
    """For all candidates or trials together, with 95% intervals."""
    unit: Literal["record", "group", "trial"] = "record"
    """What the intervals count as one independent sample."""
    covers: str = ""
    """The chance that the intervals allow for."""
    members: int | None = None
    """The units judged that were in; for unlearning, the trials."""
    non_members: int | None = None
    groups: Part | None = None
    """The risk for a whole group, such as a patient, from all its records together."""
    clients: list[Part] = Field(default_factory=list)
    """For each holder, the worst first."""
    classes: list[Part] = Field(default_factory=list)
    """For each class, the worst first."""
    repeats: list[Part] = Field(default_factory=list)
    """For each target federation, if there are several. Their spread is that of the training."""
    roc: RocCurve | None = None
    details: dict[str, float] = Field(default_factory=dict)
    """Figures of this attack alone, such as the size of the change that it needed."""
    is_baseline: bool = False
    """Whether it only shows the chance level, and so is no attack to rank or to gate."""
    skipped: str | None = None
    """Why it did not finish. It then has no metrics."""


class Control(Plain):
    """A test of the audit itself."""

    question: Question
    kind: Literal["negative", "positive", "fit"]
    """`fit` is the test of a site's spec against its recording."""
    held: bool
    detail: str
    check: str | None = None
    """The check that it decides, if that is not the one of its kind."""


class CheckResult(Plain):
    """One condition of the verdict. A check that fails in several ways has several results."""

    id: str
    kind: CheckKind
    outcome: Literal["held", "failed", "waived", "not-applicable"]
    """`waived` means that it failed, and that a proof settles every judged cell that it affects."""
    message: str = ""
    """What is wrong and the remedy, or why the check does not apply."""
    questions: list[Question] = Field(default_factory=list)
    """The questions that its failure affects."""
    observers: list[Observer] = Field(default_factory=list)
    """The observers that its failure affects."""
    waivable: bool = False
    """Whether a proof can settle what its failure leaves in doubt."""

    def bars(self, question: Question, observer: Observer) -> bool:
        """Tell whether it keeps this cell from a pass by measurement."""
        return self.kind != "note" and question in self.questions and observer in self.observers


class Cell(Plain):
    """The verdict on one question for one observer."""

    question: Question
    observer: Observer
    verdict: Verdict | None
    """Null where the policy does not judge it."""
    rests_on_proof: bool = False
    """Whether it passes by a guarantee, and not merely because the attacks failed."""
    is_bounded: bool = False
    """Whether that guarantee keeps every possible attack within the policy's limits."""
    bounds: dict[str, float] = Field(default_factory=dict)
    """The most that any attack can score, by metric, if a guarantee covers the cell."""
    bounded_by: int | None = None
    """The place of that guarantee: 0 for `guarantee`, and from 1 for `other_guarantees`."""
    evidence: EvidenceLevel | None = None
    """How sure it is that anything leaks at all, whatever the limits are."""
    answer: Answer | None = None
    """The verdict and the evidence in one word, as the report's first screen shows them."""


class UtilityFigure(Plain):
    """How good the served model is on the test records, with a 95% interval.

    Without a server, it is the mean over the clients' models.
    """

    name: str
    """As `task.utility` names it."""
    title: str
    value: float | None
    low: float | None
    high: float | None
    chance: float | None = None
    """What a model that has learnt nothing reaches."""
    higher_is_better: bool = True
    is_percentage: bool = False
    """Whether it is a share that is shown in per cent."""

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.value, self.low, self.high)

    def reaches(self, goal: float) -> bool:
        if self.value is None:
            return False
        return self.value >= goal if self.higher_is_better else self.value <= goal

    @property
    def beats_chance(self) -> bool:
        """Whether the whole interval is better than a model that has learnt nothing."""
        if self.chance is None or self.low is None or self.high is None:
            return False
        return self.low > self.chance if self.higher_is_better else self.high < self.chance


class ArmResult(Plain):
    """One defence at one point of the sweep; in the audit of a recording, one site."""

    defense: str
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    """The swept keys."""
    defense_settings: list[dict[str, JsonValue]] = Field(default_factory=list)
    """Each stacked defence with all its keys, as audited."""
    verdict: Verdict | None = None
    reasons: list[str] = Field(default_factory=list)
    """Why it failed or is inconclusive, the weightiest first."""
    decides: bool = False
    """Whether the policy's overall verdict rests on this arm."""
    cells: list[Cell] = Field(default_factory=list)
    utility: UtilityFigure | None = None
    """The figure that ranks defences. Where it is null, that is `accuracy`."""
    other_utilities: list[UtilityFigure] = Field(default_factory=list)
    accuracy: Estimate | None = None
    """Null where the task has none."""
    guessing_accuracy: float | None = None
    """The share of the largest class among the test records."""
    guarantee: Guarantee | None = None
    other_guarantees: list[Guarantee] = Field(default_factory=list)
    """What holds besides, for another unit or relation."""
    refutations: list[str] = Field(default_factory=list)
    """Guarantees that an attack disproved."""
    no_guarantee: str | None = None
    """Why `guarantee` is null."""
    sent_beside: list[str] | None = None
    """What a site sent beside its model, by name and size. Null unless a recording shows it."""
    findings: list[Finding] = Field(default_factory=list)
    controls: list[Control] = Field(default_factory=list)
    checks: list[CheckResult] = Field(default_factory=list)
    gaps: list[str] = Field(default_factory=list)
    """The messages of the checks that failed and keep a cell from a pass."""
    unfit: list[str] = Field(default_factory=list)
    """Attacks that do not apply to this model, and why."""
    warnings: list[str] = Field(default_factory=list)
    """What belongs beside the verdict, such as a model that is no better than guessing."""
    exhibits: list[Exhibit] = Field(default_factory=list)

    @property
    def guarantees(self) -> list[Guarantee]:
        return [self.guarantee, *self.other_guarantees] if self.guarantee else []

    def failed(self, check: str) -> bool:
        """Tell whether this check failed, and was not waived."""
        return any(one.id == check and one.outcome == "failed" for one in self.checks)


class Provenance(Plain):
    """What it takes to make the same figures again."""

    spec: dict[str, JsonValue]
    versions: dict[str, str]
    data_fingerprint: str | None = None
    data_kind: str | None = None
    """What the records are, as in `rows of a table`."""
    device: str = "cpu"
    date: str | None = None
    """The day of the audit, as in 2026-01-31."""
    training_records: int | None = None
    test_records: int | None = None
    clients: int | None = None


class Recommendation(Plain):
    """What `fedaudit recommend` found. The rest of its report is the audit of the choice."""

    is_found: bool
    federation: dict[str, JsonValue]
    """The keys of `[federation]` to change. A null stands for a key to remove."""
    defense: dict[str, JsonValue] | None
    """The `[[defenses]]` table to add."""
    advice: list[str]
    trade_off: Table
    model: dict[str, JsonValue] = Field(default_factory=dict)
    """The keys of `[model]` to change."""
    is_proven: bool = False
    """Whether the choice passes by proof, and not only because no attack broke it."""
    utility_by_epsilon: Plot | None = None
    untried: list[str] = Field(default_factory=list)
    """What there was no time to try."""


class AuditResult(Plain):
    schema_version: Literal[1] = 1
    source: SourceKind = "simulation"
    verdict: Verdict | None = None
    """Null without a policy, unless a claimed ε was refuted."""
    reasons: list[str] = Field(default_factory=list)
    policy: dict[str, JsonValue] | None = None
    """The limits in force, defaults included."""
    group_name: str | None = None
    """What the user calls a group, such as `patient`."""
    warnings: list[str] = Field(default_factory=list)
    arms: list[ArmResult]
    provenance: Provenance
    recommendation: Recommendation | None = None
