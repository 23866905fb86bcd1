"""The spec: what to audit. Each package owns its table, and this composes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr

from fedaudit.data.settings import DataSettings
from fedaudit.federation.settings import FederationSettings
from fedaudit.models.settings import ModelSettings
from fedaudit.questions.epsilon.settings import EpsilonAuditSettings
from fedaudit.questions.membership.settings import MembershipSettings
from fedaudit.questions.participation.settings import ParticipationSettings
from fedaudit.questions.policy import Policy
from fedaudit.support.settings import Settings
from fedaudit.tasks.registry import TaskSettings
from fedaudit.unlearning.settings import UnlearningSettings


class Spec(Settings):
    """Make one with `load_spec`."""

    spec_version: Literal[1] = 1
    """The version of this format."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides every random draw."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    """Independent target federations for each arm."""
    task: TaskSettings = TaskSettings()
    data: DataSettings
    model: ModelSettings = ModelSettings()
    federation: FederationSettings = FederationSettings()
    defenses: list[dict[str, Any]] = []
    """Each is an arm beside `none`: a `name`, its keys, a `label`, and `also` to stack more."""
    membership: MembershipSettings | None = None
    participation: ParticipationSettings | None = None
    unlearning: UnlearningSettings | None = None
    epsilon_audit: EpsilonAuditSettings | None = None
    policy: Policy | None = None
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Dotted keys and their values. Every combination is audited, for every defence."""

    _base: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def base(self) -> Path:
        """The folder that the spec's paths are relative to."""
        return self._base

    def relative_to(self, base: Path) -> Self:
        spec = self.model_copy()
        spec._base = base.absolute()
        return spec
