"""The spec: what to audit. Each package owns its table, and this composes them."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import Field, PrivateAttr, create_model

from fedaudit.data.settings import DataSettings
from fedaudit.federation.settings import FederationSettings
from fedaudit.models.settings import ModelSettings
from fedaudit.questions.epsilon.settings import EpsilonAuditSettings
from fedaudit.questions.policy import Policy, policy_model
from fedaudit.questions.registry import QUESTIONS
from fedaudit.support.settings import Settings
from fedaudit.tasks.settings import TaskSettings

_Table = TypeVar("_Table", bound=Settings)
_Spec = TypeVar("_Spec", bound="Spec")


class Spec(Settings):
    """What to audit. `load_spec` makes one, which also has a table for each question."""

    spec_version: Literal[1] = 1
    """The version of this format."""
    seed: Annotated[int, Field(ge=0, le=2**128)] = 0
    """Decides every random draw."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
    """Independent target federations for each arm."""
    task: TaskSettings = TaskSettings()
    data: DataSettings
    model: ModelSettings = ModelSettings()
    federation: FederationSettings = FederationSettings()
    defenses: list[dict[str, Any]] = []
    """Each is an arm beside `none`: a `name`, its keys, a `label`, and `also` to stack more."""
    epsilon_audit: EpsilonAuditSettings | None = None
    policy: Policy | None = None
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Dotted keys and their values. Every combination is audited, for every defence."""

    _base: Path = PrivateAttr(default_factory=Path.cwd)
    _file: Path | None = PrivateAttr(default=None)

    @property
    def base(self) -> Path:
        """The folder that the spec's paths are relative to."""
        return self._base

    @property
    def file(self) -> Path | None:
        """The file that `load_spec` read, if any."""
        return self._file

    def relative_to(self, base: Path, file: Path | None = None) -> Self:
        spec = self.model_copy()
        spec._base, spec._file = base.absolute(), file and file.absolute()
        return spec

    def table(self, kind: type[_Table]) -> _Table | None:
        """Return the table of this type, if the spec has it."""
        return next((table for table in vars(self).values() if type(table) is kind), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__base__,), self.__getstate__()


def spec_model(base: type[_Spec]) -> type[_Spec]:
    """Return `base` extended by the tables and policy keys of the registered questions."""
    tables = tuple((question.name, question.settings) for question in QUESTIONS.values())
    return cast(type[_Spec], _with_tables(base, (*tables, ("policy", policy_model()))))


@cache
def _with_tables(base: type[Spec], tables: tuple[tuple[str, type[Settings]], ...]) -> type[Spec]:
    fields: dict[str, Any] = {name: (kind | None, None) for name, kind in tables}
    return create_model(base.__name__, __base__=base, __doc__=base.__doc__, **fields)


def _blank(base: type[Spec]) -> Spec:
    return object.__new__(spec_model(base))
