"""The columns that an arm hides, and the attacks on them."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from fedaudit.attacks.attack import Attack
from fedaudit.attacks.attribute.attacks import ATTACKS
from fedaudit.attacks.attribute.versions import MOST_COPIED_BYTES, ColumnVersions
from fedaudit.data.tables.table import header_key
from fedaudit.data.versions import HiddenColumn, hidden_column
from fedaudit.questions.arm import Arm
from fedaudit.questions.attribute.question import AttributeSettings
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults

_PLACE = "attribute.columns"
_VERSIONS = 24_000


@dataclass(frozen=True, eq=False)
class AskedColumn:
    """A hidden column: the truth for the judge, and what the attacks are told."""

    column: HiddenColumn
    told: ColumnVersions
    attacks: tuple[Attack, ...]
    """There are none on a column that never reaches training."""

    @classmethod
    def of(cls, name: str, column: HiddenColumn, records: int | None = None) -> "AskedColumn":
        told = ColumnVersions.of(name, column, records or _VERSIONS // column.count)
        if not records and not told.shares_records:
            fitting = max(10, MOST_COPIED_BYTES // (told.record_bytes * column.count))
            told = replace(told, most_asked=min(told.most_asked, fitting))
        return cls(column, told, tuple(kind(told) for kind in ATTACKS if column.is_given))


_columns: WeakKeyDictionary[Arm, tuple[AskedColumn, ...]] = WeakKeyDictionary()


def columns_of(arm: Arm) -> tuple[AskedColumn, ...]:
    """Return each column that the spec hides. Raises `InputError` with the faults of them all."""
    if (settings := arm.spec.table(AttributeSettings)) is None:
        return ()
    if arm not in _columns:
        faults: list[Fault] = []
        columns = []
        for name in {header_key(name): name for name in settings.columns}.values():
            with collect_into(faults):
                columns.append(AskedColumn.of(name, _column(arm, name), settings.records))
        raise_faults(faults)
        _columns[arm] = tuple(columns)
    return _columns[arm]


def _column(arm: Arm, name: str) -> HiddenColumn:
    data = arm.spec.data
    for key, taken in (("site", data.site), ("group", data.group)):
        if isinstance(taken, str) and header_key(taken) == header_key(name):
            cause = f"'{name}' is data.{key}, which the attacker of this question is told"
            figure = "site_gain" if key == "site" else "whole groups"
            raise InputError.at(_PLACE, cause, f"Remove it: [membership] reports {figure}")
    return hidden_column(arm.dataset, name, data, arm.spec.base, _PLACE)


def attribute_attacks(arm: Arm) -> tuple[Attack, ...]:
    """Return the attacks on all hidden columns that some observer of the source could run."""
    made = (attack for asked in columns_of(arm) for attack in asked.attacks)
    attacks = [attack for attack in made if attack.suits_training(arm.recipe.training)]
    return tuple(attack for attack in arm.source.offered(attacks) if attack in attacks)
