"""The one driver: tune, run every job, and judge each arm, whatever the source."""

import platform
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version

from fedaudit.audit.evidence import with_answers
from fedaudit.audit.plan import ArmPlan, Plan
from fedaudit.audit.proofs import Proofs
from fedaudit.audit.reasons import check_results, reasons_of, refutations_of, remarks_on
from fedaudit.audit.verdict import decide, worst
from fedaudit.checks.registry import CHECKS, flags_after
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.jobs.job import Outputs
from fedaudit.jobs.runner import Runner
from fedaudit.privacy.bounds import bound_on
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Judgement
from fedaudit.questions.guarantees import arm_guarantees, defense_exhibits
from fedaudit.questions.registry import QUESTIONS
from fedaudit.questions.results import ArmResult, AuditResult, Cell, CheckResult, Provenance
from fedaudit.support.paths import without_folders
from fedaudit.support.usercode import blaming_user_code
from fedaudit.version import __version__

_LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "opacus", "dp-accounting")


def run_audit(plan: Plan, runner: Runner, device: str = "cpu") -> AuditResult:
    """Carry out a plan, and return its result with no path of this machine in it."""
    tuned = _tuned(plan.arms, runner)
    outputs = runner.run(job for arm, _ in tuned for job in arm.jobs())
    siblings = plan.sites * sum(arm.decides for arm in plan.arms)
    with blaming_user_code():
        judged = [
            _result(arm, _judgement(arm, earlier, outputs), siblings if arm.decides else 1)
            for arm, earlier in tuned
        ]
    # A refuted guarantee fails the audit, whichever arm the policy is about.
    deciding = [result for result in judged if result.decides or result.refutations]
    verdict = worst(result.verdict for result in deciding)
    policy = plan.spec.policy
    result = AuditResult(
        source=plan.arms[0].arm.source.kind,
        verdict=verdict,
        reasons=next((_reasons(r, deciding) for r in deciding if r.verdict == verdict), []),
        policy=policy.model_dump(mode="json") if policy else None,
        group_name=plan.spec.data.group or ("group" if plan.spec.data.group_pattern else None),
        warnings=plan.warnings(),
        arms=judged,
        provenance=_provenance(plan, device),
    )
    return without_folders(with_answers(result), plan.spec, plan.spec.base)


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


def _judgement(plan: ArmPlan, tuning: Judgement, outputs: Outputs) -> Judgement:
    arm, judgement = plan.arm, Judgement(flags=list(plan.flags))
    for game in plan.games:
        judgement.extend(game.judge(outputs))
    judgement.extend(tuning)
    judgement.flags += flags_after(arm, judgement)
    judgement.warnings += plan.warnings()
    if arm.real_run is None:
        judgement.exhibits += defense_exhibits(arm)
    return judgement


def _result(plan: ArmPlan, judgement: Judgement, siblings: int) -> ArmResult:
    arm, claimed = plan.arm, arm_guarantees(plan.arm)
    proofs = Proofs.of_arm(arm)
    decision = decide(judgement, arm.spec.policy, arm.cells, siblings, proofs)
    checks = check_results(arm, judgement, decision)
    barring = (c for c in checks if c.outcome == "failed" and c.kind != "note" and c.questions)
    shown = (check.message for check in checks if _stands_beside_the_verdict(check))
    refutations = refutations_of(decision, judgement)
    guarantees = [] if isinstance(claimed, NoGuarantee) else list(claimed)
    utility, *other_utilities = judgement.utilities
    accuracy = next((one for one in judgement.utilities if one.name == "accuracy"), None)
    return ArmResult(
        defense=arm.name,
        settings=dict(arm.swept),
        defense_settings=[{"name": d.name, **d.model_dump(mode="json")} for d in arm.defenses],
        verdict=decision.verdict,
        reasons=reasons_of(decision, judgement),
        decides=plan.decides,
        cells=[c if refutations else _with_bounds(c, proofs, judgement) for c in decision.cells],
        utility=utility,
        other_utilities=other_utilities,
        accuracy=accuracy.estimate if accuracy else None,
        guessing_accuracy=accuracy.chance if accuracy else None,
        guarantee=next(iter(guarantees), None),
        other_guarantees=guarantees[1:],
        refutations=refutations,
        no_guarantee=claimed.reason if isinstance(claimed, NoGuarantee) else None,
        sent_beside=arm.real_run.sent_beside if arm.real_run else None,
        findings=judgement.findings,
        controls=judgement.controls,
        checks=checks,
        gaps=list(dict.fromkeys(check.message for check in barring)),
        unfit=list(dict.fromkeys(judgement.unfit)),
        warnings=list(dict.fromkeys([*remarks_on(decision), *shown, *judgement.warnings])),
        exhibits=judgement.exhibits,
    )


def _with_bounds(cell: Cell, proofs: Proofs, judgement: Judgement) -> Cell:
    if not (covering := proofs.covering(cell.question, cell.observer, judgement.relations)):
        return cell
    tightest = min(covering, key=lambda claim: claim.auc_at_most)
    bounds = {
        metric.id: bound_on(tightest, metric.id) for metric in QUESTIONS[cell.question].metrics
    }
    known = {metric: bound for metric, bound in bounds.items() if bound is not None}
    return cell.model_copy(update={"bounds": known, "bounded_by": proofs.claims.index(tightest)})


def _stands_beside_the_verdict(result: CheckResult) -> bool:
    if result.outcome == "failed" and result.kind in ("note", "unseen-leak"):
        return True
    return result.outcome in ("failed", "waived") and CHECKS[result.id].always_shown


def _reasons(result: ArmResult, deciding: Sequence[ArmResult]) -> list[str]:
    """Return an arm's reasons, under its name where the reader could not tell which is meant."""
    if len(deciding) == 1 and result.decides:
        return result.reasons
    name = ", ".join([result.defense, *(f"{k} = {v}" for k, v in result.settings.items())])
    return [f"For {name}: {reason}" for reason in result.reasons]


def _provenance(plan: Plan, device: str) -> Provenance:
    arm = plan.arms[0].arm
    # Listed categories and classes are values of records, perhaps of a single one.
    hidden = {"site": {"classes"}}
    tables = plan.spec.model_dump(mode="json", exclude_none=True, exclude=hidden)
    tables["data"] = plan.spec.data.for_report()
    versions = {"fedaudit": __version__, "python": platform.python_version()}
    return Provenance(
        spec=tables,
        versions=versions | {name: version(name) for name in _LIBRARIES},
        data_fingerprint=arm.dataset.fingerprint,
        data_kind=_data_kind(arm),
        device=device,
        date=date.today().isoformat(),
        training_records=len(arm.dataset.train),
        test_records=len(arm.dataset.test),
        clients=len(arm.client_names) or None,
    )


def _data_kind(arm: Arm) -> str:
    if arm.spec.data.text:
        return "texts"
    if arm.dataset.is_images:
        return "images"
    return "arrays" if arm.dataset.encoding is None else "rows of a table"
