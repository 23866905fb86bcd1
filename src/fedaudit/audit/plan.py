"""Everything that can be known before training: the arms, their games, and every fault."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from fedaudit.audit.loading import SpecSource, load_spec, sound_part
from fedaudit.audit.questions import deciding, game_makers, policy_faults
from fedaudit.audit.resources import Resources
from fedaudit.audit.spec import Spec
from fedaudit.audit.sweep import ArmSpec, arm_specs
from fedaudit.checks.registry import flags_before
from fedaudit.data.partition import Partition
from fedaudit.federation.defense import Defense, Setup
from fedaudit.jobs.job import Job
from fedaudit.questions.arm import Arm, questions_of
from fedaudit.questions.game import Flag, Game, Tuning
from fedaudit.questions.utility import UtilityGame
from fedaudit.sources.real_run import RealRun
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.usercode import blaming_user_code

_Game = TypeVar("_Game", bound=Game)


@dataclass(frozen=True)
class ArmPlan:
    arm: Arm
    games: Sequence[Game]
    """The utility game first."""
    decides: bool

    @classmethod
    def of(cls, arm: Arm, decides: bool) -> Self:
        """Make an arm's games. Raises one error with the faults of them all."""
        faults: list[Fault] = []
        games: list[Game] = []
        for make_game in game_makers(arm):
            with collect_into(faults):
                games.append(make_game())
        raise_faults(faults)
        return cls(arm, [UtilityGame(arm), *games], decides)

    @cached_property
    def tunings(self) -> list[Tuning]:
        return [tuning for game in self.games if (tuning := game.tuning())]

    def jobs(self) -> list[Job]:
        return [job for game in self.games for job in game.jobs()]

    @cached_property
    def flags(self) -> list[Flag]:
        """The checks that are known to fail before any attack runs."""
        with blaming_user_code():
            return [*flags_before(self.arm), *(f for game in self.games for f in game.flags())]

    def warnings(self) -> list[str]:
        """Return the remarks on the model, the defences and the games."""
        arm = self.arm
        warnings = [
            *arm.model.warnings(),
            *(caveat for defense in arm.defenses for caveat in defense.caveats(arm.recipe.setup)),
            *(warning for game in self.games for warning in game.warnings()),
        ]
        if arm.real_run is None and arm.spec.model.weights and not arm.spec.model.new_output_layer:
            warnings.append(
                "model.weights is only where the simulated training starts. To audit a finished "
                "model, run `fedaudit model WEIGHTS SPEC`."
            )
        return list(dict.fromkeys(warnings))


@dataclass(frozen=True)
class Plan:
    spec: Spec
    arms: Sequence[ArmPlan]
    sites: int = 1
    """How many such audits make up the verdict on one run. A failure is corrected for them all."""

    def jobs(self) -> list[Job]:
        """Return all the work, with each defence as it stands before any tuning."""
        tuning = [job for arm in self.arms for tuning in arm.tunings for job in tuning.jobs()]
        return [*tuning, *(job for arm in self.arms for job in arm.jobs())]

    def game_for(self, option: str, question: str, kind: type[_Game]) -> tuple[Spec, _Game]:
        """Return one question's game in the first arm that decides, for an option that needs it."""
        for plan in sorted(self.arms, key=lambda plan: not plan.decides):
            for game in plan.games:
                if isinstance(game, kind):
                    return cast(Spec, plan.arm.spec), game
        raise InputError.at(option, f"the spec does not ask about {question}", f"Add [{question}]")

    def warnings(self) -> list[str]:
        """Return the remarks on the data, which concern every arm."""
        of_data = (warning for plan in self.arms for warning in plan.arm.dataset.warnings)
        return list(dict.fromkeys(of_data))


def make_plan(source: Spec | SpecSource, store: Path) -> Plan:
    """Plan a simulation, with its data in the folder `store`. Raises one error with all faults."""
    resources = Resources(store)
    try:
        spec = source if isinstance(source, Spec) else load_spec(source)
    except InputError as error:
        faults = list(error.faults)
        if not isinstance(source, Spec) and (part := sound_part(source)):
            with collect_into(faults):
                resources.model(part)
        raise InputError(*dict.fromkeys(faults)) from None
    faults = list(policy_faults(spec, arm_specs(spec)))
    spec = _with_default_limits(spec)
    specs = arm_specs(spec)
    decides = deciding(spec.policy, specs) if spec.policy else [False] * len(specs)
    plans = []
    for arm_spec, is_deciding in zip(specs, decides, strict=True):
        with collect_into(faults), blaming_user_code():
            plans.append(ArmPlan.of(make_arm(arm_spec, resources), is_deciding))
    raise_faults(faults)
    return Plan(spec, plans)


def real_run_plan(
    spec: Spec, run: RealRun, defense: str = "none", settings: Mapping[str, Any] | None = None
) -> Plan:
    """Plan the audit of a recording at one site, or of a finished model, as a single arm."""
    spec, recipe = _with_default_limits(spec), run.recipe
    members = recipe.dataset.train
    alone = Partition((members,), ("this site",), members[:0])
    given = recipe.defenses, recipe.dataset, recipe.model, alone, recipe.own_loop
    with blaming_user_code():
        arm = ArmPlan.of(Arm(defense, "", settings or {}, spec, *given, run), decides=True)
    return Plan(spec, [arm])


def _with_default_limits(spec: Spec) -> Spec:
    if spec.policy is None:
        return spec
    return spec.model_copy(update={"policy": spec.policy.for_questions(questions_of(spec))})


def make_arm(arm_spec: ArmSpec, resources: Resources) -> Arm:
    """Return the arm with its data and model. Raises `InputError` if a defence does not fit."""
    spec, stack = arm_spec.spec, arm_spec.stack
    arm = Arm(stack.name, stack.place, arm_spec.swept, spec, arm_spec.defenses, *resources.of(spec))
    raise_faults(
        replace(fault, place=".".join(filter(None, (place, fault.place))))
        for place, defense in zip(stack.places, arm.defenses, strict=True)
        for fault in defense.faults(arm.recipe.setup) or _conflicts(defense, arm.recipe.setup)
    )
    return arm


def _conflicts(defense: Defense, setup: Setup) -> Iterator[Fault]:
    """Refuse a defence that would be reported as applied, and could not be."""
    is_summed = setup.federation.secure_aggregation
    if is_summed and defense.changes_aggregation and not defense.works_on_sums:
        cause = f"{defense.name} needs single updates, which secure_aggregation hides"
        yield Fault("", cause, "Remove one of the two")
    if setup.own_loop and (own := setup.training([defense])).runs_own_loop:
        plain = setup.training()
        if replace(own, before_sending=(), planned_counts=()) != plain:
            cause = f"{defense.name} changes the built-in loop, which federation.train replaces"
            yield Fault("", cause, "Make the change in your own function")
