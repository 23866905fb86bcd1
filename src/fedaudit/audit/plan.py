"""Everything that can be known before training: the arms, their games, and every fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar, cast

from fedaudit.audit.loading import SpecSource, load_spec, sound_part
from fedaudit.audit.questions import asked, deciding, game_makers, policy_faults
from fedaudit.audit.resources import Resources
from fedaudit.audit.spec import Spec
from fedaudit.audit.sweep import ArmSpec, arm_specs
from fedaudit.federation.defense import Defense, Setup
from fedaudit.jobs.job import Job
from fedaudit.questions.arm import Arm
from fedaudit.questions.game import Game, Tuning
from fedaudit.questions.guarantees import guarantee_caveats
from fedaudit.questions.utility import UtilityGame
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.usercode import blaming_user_code

_Game = TypeVar("_Game", bound=Game)


@dataclass(frozen=True)
class ArmPlan:
    arm: Arm
    utility: UtilityGame
    games: Sequence[Game]
    """The utility game first."""
    decides: bool

    @classmethod
    def of(cls, arm: Arm, decides: bool) -> Self:
        faults: list[Fault] = []
        games: list[Game] = []
        for make_game in game_makers(arm):
            with collect_into(faults):
                games.append(make_game())
        raise_faults(faults)
        utility = UtilityGame(arm)
        return cls(arm, utility, [utility, *games], decides)

    @cached_property
    def tunings(self) -> list[Tuning]:
        return [tuning for game in self.games if (tuning := game.tuning())]

    def jobs(self) -> list[Job]:
        return [job for game in self.games for job in game.jobs()]

    def warnings(self) -> list[str]:
        arm, policy = self.arm, self.arm.spec.policy
        warnings = [
            *arm.model.warnings(),
            *_training_warnings(arm),
            *(caveat for defense in arm.defenses for caveat in defense.caveats(arm.recipe.setup)),
            *guarantee_caveats(arm),
            *(warning for game in self.games for warning in game.warnings()),
        ]
        if names := " and ".join(defense.name for defense in arm.query_defenses):
            warnings.append(
                f"Only outsiders meet {names}. Participants and any server hold the weights, and "
                "so bypass a defence at query time."
            )
        if policy:
            cells = asked(arm.spec)
            judged = {question for question, observer in cells if policy.judges(question, observer)}
            warnings += [
                f"The policy does not judge {question}, so the verdict says nothing of it."
                for question, _ in cells
                if question not in judged
            ]
        return list(dict.fromkeys(warnings))


@dataclass(frozen=True)
class Plan:
    spec: Spec
    arms: Sequence[ArmPlan]
    notes: Sequence[str] = ()

    def jobs(self) -> list[Job]:
        """All the work, with each defence as it stands before any tuning."""
        tuning = [job for arm in self.arms for tuning in arm.tunings for job in tuning.jobs()]
        return [*tuning, *(job for arm in self.arms for job in arm.jobs())]

    def game_for(self, option: str, question: str, kind: type[_Game]) -> tuple[Spec, _Game]:
        """One question's game in the first arm that decides, for an option that needs it."""
        for plan in sorted(self.arms, key=lambda plan: not plan.decides):
            for game in plan.games:
                if isinstance(game, kind):
                    return cast(Spec, plan.arm.spec), game
        raise InputError.at(option, f"the spec does not ask about {question}", f"Add [{question}]")

    def warnings(self) -> list[str]:
        """Those about the data and the user's code, which concern every arm."""
        of_data = (warning for plan in self.arms for warning in plan.arm.dataset.warnings)
        return list(dict.fromkeys([*of_data, *self.notes]))


def make_plan(source: Spec | SpecSource, store: Path) -> Plan:
    """Read the data, into the folder `store`, and the model. Raises one error with all faults."""
    resources = Resources(store)
    try:
        spec = source if isinstance(source, Spec) else load_spec(source)
    except InputError as error:
        faults = list(error.faults)
        if not isinstance(source, Spec) and (part := sound_part(source)):
            with collect_into(faults):
                resources.model(part)
        raise InputError(*dict.fromkeys(faults)) from None
    specs = arm_specs(spec)
    faults = list(policy_faults(spec, specs))
    decides = deciding(spec.policy, specs) if spec.policy else [False] * len(specs)
    plans = []
    for arm_spec, is_deciding in zip(specs, decides, strict=True):
        with collect_into(faults), blaming_user_code():
            plans.append(ArmPlan.of(_arm(arm_spec, resources), is_deciding))
    raise_faults(faults)
    return Plan(spec, plans, resources.warnings)


def _arm(arm_spec: ArmSpec, resources: Resources) -> Arm:
    spec, stack = arm_spec.spec, arm_spec.stack
    arm = Arm(stack.name, stack.place, arm_spec.swept, spec, arm_spec.defenses, *resources.of(spec))
    raise_faults(
        replace(fault, place=".".join(filter(None, (place, fault.place))))
        for place, defense in zip(stack.places, arm.defenses, strict=True)
        for fault in defense.faults(arm.recipe.setup) or _conflicts(defense, arm.recipe.setup)
    )
    return arm


def _conflicts(defense: Defense, setup: Setup) -> Iterator[Fault]:
    """Where a defence would be reported as applied, and could not be."""
    is_summed = setup.federation.secure_aggregation
    if is_summed and defense.changes_aggregation and not defense.works_on_sums:
        cause = f"{defense.name} needs single updates, which secure_aggregation hides"
        yield Fault("", cause, "Remove one of the two")
    if setup.own_loop and (own := setup.training([defense])).runs_own_loop:
        plain = setup.training()
        if replace(own, before_sending=(), hides_count=plain.hides_count) != plain:
            cause = f"{defense.name} changes the built-in loop, which federation.train replaces"
            yield Fault("", cause, "Make the change in your own function")


def _training_warnings(arm: Arm) -> Iterator[str]:
    federation, sizes = arm.spec.federation, arm.recipe.client_sizes
    if arm.own_loop and not arm.recipe.setup.training(arm.defenses).runs_own_loop:
        yield (
            "This defence replaces federation.train with a loop of its own, which follows the "
            "other keys of [federation]. The figures are for that loop, and not for yours."
        )
    if federation.secure_aggregation and (count := federation.clients_per_round(len(sizes))) <= 3:
        yield (
            f"Secure aggregation hides little in a sum of {count:g}: whoever knows all the updates "
            "but one has that one too."
        )
