"""One defence at one point of the sweep, with its data and model at hand."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fedaudit.data.dataset import Dataset
from fedaudit.data.partition import Partition
from fedaudit.federation.defense import Defense
from fedaudit.models.factory import ModelFactory
from fedaudit.questions.recipe import Recipe

if TYPE_CHECKING:
    from fedaudit.audit.spec import Spec


@dataclass(frozen=True, eq=False)
class Arm:
    name: str
    """`none`, a defence's name or label, or a stack's names joined by `+`."""
    place: str
    """Where the spec describes its defence, such as `defenses[0]`, for errors."""
    swept: Mapping[str, Any]
    spec: "Spec"
    """With the swept keys set."""
    defenses: tuple[Defense, ...]
    dataset: Dataset
    model: ModelFactory
    partition: Partition
    """The same for every defence, so that arms differ in nothing else."""

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(
            self.dataset,
            self.model,
            self.spec.federation,
            tuple(map(len, self.partition.records)),
            tuple(defense for defense in self.defenses if defense.changes_training),
        )

    @property
    def query_defenses(self) -> tuple[Defense, ...]:
        return tuple(defense for defense in self.defenses if defense.changes_answers)
