"""`fedaudit check`: every fault at once, or else what the audit will do and how long it takes."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil
from rich.filesize import decimal

from fedaudit.audit.plan import ArmPlan, Plan, make_plan
from fedaudit.checks.check import Waiver
from fedaudit.checks.registry import CHECKS
from fedaudit.cli.output import console, say
from fedaudit.cli.progress import duration
from fedaudit.data.naming import plural
from fedaudit.federation.guarantee import NoGuarantee
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.forecast import estimate
from fedaudit.questions.arm import Arm
from fedaudit.questions.guarantees import arm_guarantees

_WAYS_OUT: dict[Waiver, str] = {"never": "", "ledger": "", "proof": " A proof would settle it."}


def check_spec(spec: Path, workers: int | None, device: str) -> None:
    cache, out = Cache(), console()
    with cache.in_use():
        plan = make_plan(spec, cache.data_folder)
        forecast = estimate(plan.jobs(), cache, workers, device)
    sections = {
        "Data and federation": (line for arm in plan.arms for line in _setting(arm.arm)),
        "Games": (line for arm in plan.arms for game in arm.games for line in game.summary()),
        "Arms and their guarantees": _arms(plan),
        "Checks that stand in the way of a pass": _by_arm(plan, _obstacles),
        "Warnings": [*plan.warnings(), *_by_arm(plan, _remarks), *forecast.warnings],
    }
    for title, lines in sections.items():
        if distinct := list(dict.fromkeys(lines)):
            say(out, title, "bold")
            for line in distinct:
                say(out, f"  {line}")
    cached = f", of which {forecast.cached:,} are in the cache" if forecast.cached else ""
    say(out, f"{spec} has no fault. It makes {plural(forecast.jobs, 'job')}{cached}.", "bold")
    say(
        out,
        f"Estimated time: {duration(forecast.seconds)} on {plural(forecast.workers, 'worker')}, "
        f"with about {decimal(forecast.bytes_per_worker)} of memory each.",
    )
    say(out, f"The main process, with the data, takes about {decimal(_main_bytes(plan))} besides.")


def _main_bytes(plan: Plan) -> int:
    """Return the peak of this process, which has read the data as a run will, plus the records."""
    if sys.platform == "win32":
        peak = int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    datasets = {own.arm.dataset.fingerprint: own.arm.dataset for own in plan.arms}
    return peak + sum(dataset.stored_bytes for dataset in datasets.values())


def _setting(arm: Arm) -> Iterable[str]:
    dataset, federation, sizes = arm.dataset, arm.spec.federation, arm.recipe.client_sizes
    groups = "" if dataset.groups is None else f" in {plural(dataset.groups.max() + 1, 'group')}"
    kinds = plural(dataset.num_classes, "class") if arm.model.task.has_classes else None
    target = f"in {kinds}" if kinds else f"for the task '{arm.model.task.name}'"
    loop = f" by {arm.own_loop.name}" if arm.own_loop else ""
    held = f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"
    return (
        f"{len(dataset.train):,} training and {len(dataset.test):,} test records{groups}, of shape "
        f"{' × '.join(map(str, dataset.input_shape))}, {target}.",
        f"The model is given {arm.model.describe_inputs()}.",
        f"{plural(len(sizes), 'client')} of {held} records train {arm.model.settings.name}{loop} "
        f"for {plural(federation.rounds, 'round')}, on the topology '{federation.topology}'.",
    )


def _title(arm: Arm) -> str:
    swept = ", ".join(f"{key} = {value}" for key, value in arm.swept.items())
    return f"{arm.name} ({swept})" if swept else arm.name


def _arms(plan: Plan) -> Iterator[str]:
    """Yield each arm's guarantees. Swept values are named only where the guarantees differ."""
    claims = [(arm_plan.arm, _claims(arm_plan.arm)) for arm_plan in plan.arms]
    for arm, lines in claims:
        varies = any(other.name == arm.name and theirs != lines for other, theirs in claims)
        yield from (f"{_title(arm) if varies else arm.name}: {line}" for line in lines)


def _claims(arm: Arm) -> list[str]:
    claimed = arm_guarantees(arm)
    if isinstance(claimed, NoGuarantee):
        return [f"no guarantee. {claimed.reason}"]
    assumptions = dict.fromkeys(each for claim in claimed for each in claim.assumptions)
    return [*map(str, claimed), *(f"it assumes this. {each}" for each in assumptions)]


def _obstacles(plan: ArmPlan) -> Iterator[str]:
    for flag in plan.flags:
        if (check := CHECKS[flag.check]).kind != "note":
            yield f"{flag.message}{_WAYS_OUT[check.waiver]} ({check.id})"


def _remarks(plan: ArmPlan) -> list[str]:
    notes = (flag.message for flag in plan.flags if CHECKS[flag.check].kind == "note")
    return [*notes, *plan.warnings()]


def _by_arm(plan: Plan, lines_of: Callable[[ArmPlan], Iterable[str]]) -> Iterator[str]:
    """Give each line once, under the names of its arms unless it concerns them all."""
    arms_of: dict[str, list[str]] = {}
    for arm_plan in plan.arms:
        for line in dict.fromkeys(lines_of(arm_plan)):
            arms_of.setdefault(line, []).append(arm_plan.arm.name)
    for line, names in arms_of.items():
        is_general = len(names) == len(plan.arms)
        yield line if is_general else f"{', '.join(dict.fromkeys(names))}: {line}"
