"""Carrying out a plan: tune, run every job, and judge each arm."""

import platform
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from typing import Any

from fedaudit.audit.plan import ArmPlan, Plan
from fedaudit.audit.proofs import Proofs
from fedaudit.audit.questions import asked
from fedaudit.audit.spec import Spec
from fedaudit.audit.verdict import decide, worst
from fedaudit.data.dataset import Dataset
from fedaudit.federation.guarantee import Guarantee, NoGuarantee, Observer
from fedaudit.jobs.job import Outputs
from fedaudit.jobs.runner import Runner
from fedaudit.questions.game import CoverageGap, Judgement
from fedaudit.questions.guarantees import arm_guarantees, defense_exhibits
from fedaudit.questions.policy import Policy
from fedaudit.questions.results import ArmResult, AuditResult, Provenance, UtilityFigure
from fedaudit.support.paths import without_folders
from fedaudit.support.usercode import blaming_user_code
from fedaudit.version import __version__

_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "opacus", "dp-accounting")


def run_audit(plan: Plan, runner: Runner, device: str = "cpu") -> AuditResult:
    tuned = _tuned(plan.arms, runner)
    outputs = runner.run(job for arm, _ in tuned for job in arm.jobs())
    siblings = sum(arm.decides for arm in plan.arms)
    with blaming_user_code():
        judged = [_judged(arm, earlier, outputs, siblings) for arm, earlier in tuned]
    # A refuted guarantee fails the audit, whichever arm the policy is about.
    deciding = [result for result in judged if result.decides or result.refutations]
    verdict = worst(result.verdict for result in deciding)
    policy, first = plan.spec.policy, plan.arms[0].arm
    result = AuditResult(
        verdict=verdict,
        reasons=next((_reasons(r, deciding) for r in deciding if r.verdict == verdict), []),
        policy=policy.model_dump(mode="json") if policy else None,
        group_name=plan.spec.data.group,
        warnings=plan.warnings(),
        arms=judged,
        provenance=provenance_of(plan.spec, first.dataset, device, len(first.partition.names)),
    )
    return without_folders(result, plan.spec, plan.spec.base)


def provenance_of(
    spec: Spec, dataset: Dataset, device: str, clients: int | None = None
) -> Provenance:
    return Provenance(
        spec=spec.model_dump(mode="json", exclude_none=True),
        versions=versions(),
        data_fingerprint=dataset.fingerprint,
        device=device,
        date=date.today().isoformat(),
        training_records=len(dataset.train),
        test_records=len(dataset.test),
        clients=clients,
    )


def versions() -> dict[str, str]:
    own = {"fedaudit": __version__, "python": platform.python_version()}
    return own | {name: version(name) for name in _LIBRARIES}


def _tuned(arms: Sequence[ArmPlan], runner: Runner) -> list[tuple[ArmPlan, Judgement]]:
    jobs = [job for plan in arms for tuning in plan.tunings for job in tuning.jobs()]
    outputs = runner.run(jobs) if jobs else {}
    tuned = []
    for plan in arms:
        judgement = Judgement()
        for tuning in plan.tunings:
            arm, shown = tuning.settle(outputs)
            judgement.extend(shown)
            plan = ArmPlan.of(arm, plan.decides)
        tuned.append((plan, judgement))
    return tuned


def _judged(plan: ArmPlan, earlier: Judgement, outputs: Outputs, siblings: int) -> ArmResult:
    arm, judgement = plan.arm, Judgement()
    for game in plan.games:
        judgement.extend(game.judge(outputs))
    judgement.extend(earlier)
    judgement.exhibits += defense_exhibits(arm)
    judgement.warnings += plan.warnings()
    return arm_result(
        judgement,
        arm.spec.policy,
        asked(arm.spec),
        siblings if plan.decides else 1,
        arm_guarantees(arm),
        arm.dataset,
        defense=arm.name,
        settings=dict(arm.swept),
        defense_settings=[{"name": d.name, **d.model_dump(mode="json")} for d in arm.defenses],
        decides=plan.decides,
        **plan.utility.fields(outputs),
    )


def arm_result(
    judgement: Judgement,
    policy: Policy | None,
    cells: Sequence[tuple[str, Observer]],
    siblings: int,
    claimed: Sequence[Guarantee] | NoGuarantee,
    dataset: Dataset,
    **description: Any,
) -> ArmResult:
    """Decide on an arm or a site. `description` holds the fields that do not rest on the games."""
    judgement.gaps += _short_of_utility(description.get("utility"), policy, cells)
    decision = decide(judgement, policy, cells, siblings, Proofs.on(dataset, claimed))
    guarantees = [] if isinstance(claimed, NoGuarantee) else list(claimed)
    questions = {question for question, _ in cells}
    return ArmResult(
        verdict=decision.verdict,
        reasons=decision.reasons,
        cells=decision.cells,
        guarantee=next(iter(guarantees), None),
        other_guarantees=guarantees[1:],
        refutations=judgement.refutations,
        no_guarantee=claimed.reason if isinstance(claimed, NoGuarantee) else None,
        findings=judgement.findings,
        controls=judgement.controls,
        gaps=list(dict.fromkeys(gap.reason for gap in judgement.gaps if gap.question in questions)),
        unfit=list(dict.fromkeys(judgement.unfit)),
        warnings=list(dict.fromkeys([*decision.warnings, *judgement.warnings])),
        exhibits=judgement.exhibits,
        **description,
    )


def _short_of_utility(
    utility: UtilityFigure | None, policy: Policy | None, cells: Sequence[tuple[str, Observer]]
) -> list[CoverageGap]:
    """A model that is worse than it should be may not be the one that will leak."""
    least = policy.min_utility if policy else None
    if least is None or utility is None or utility.reaches(least):
        return []
    reached = "unknown" if utility.value is None else f"{utility.value:.3g}"
    reason = f"The model's {utility.title} is {reached}, and policy.min_utility expects {least:g}."
    return [CoverageGap(question, "outsider", reason) for question in dict(cells)]


def _reasons(result: ArmResult, deciding: Sequence[ArmResult]) -> list[str]:
    """An arm's reasons, under its name where the reader could not tell which arm is meant."""
    if len(deciding) == 1 and result.decides:
        return result.reasons
    name = ", ".join([result.defense, *(f"{k} = {v}" for k, v in result.settings.items())])
    return [f"For {name}: {reason}" for reason in result.reasons]
