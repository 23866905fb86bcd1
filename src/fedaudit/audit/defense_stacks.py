"""A `[[defenses]]` table: one defence, or several that are stacked in one arm."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedaudit.defenses.registry import DEFENSES
from fedaudit.federation.defense import Defense
from fedaudit.support.documents import validated
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest
from fedaudit.support.usercode import UserCode, is_code_reference, load_subclass

UNDEFENDED = "none"
_PREFIX = "defenses."


@dataclass(frozen=True)
class _StackedDefense:
    kind: type[Defense]
    values: Mapping[str, Any]
    place: str


@dataclass(frozen=True)
class DefenseStack:
    """A table whose defences are known, but whose keys a sweep may still complete."""

    name: str = UNDEFENDED
    place: str = ""
    layers: tuple[_StackedDefense, ...] = ()

    @classmethod
    def read(cls, table: Mapping[str, Any], base: Path, place: str) -> Self:
        own = dict(table)
        label, also = own.pop("label", None), own.pop("also", [])
        also = [also] if isinstance(also, dict) else also
        faults: list[Fault] = []
        if label is not None and (not isinstance(label, str) or label.strip() in ("", UNDEFENDED)):
            faults.append(Fault(f"{place}.label", f"it is {label!r}", "Give a name of your own"))
        if not (isinstance(also, list) and all(isinstance(entry, dict) for entry in also)):
            remedy = 'List the further defences, as in also = [{name = "l2"}]'
            raise InputError(*faults, Fault(f"{place}.also", "it is not a list of tables", remedy))
        layers = []
        for index, entry in enumerate([own, *also]):
            with collect_into(faults):
                layers.append(_layer(entry, base, f"{place}.also[{index - 1}]" if index else place))
        raise_faults(faults)
        return cls(label or "+".join(layer.kind.name for layer in layers), place, tuple(layers))

    @property
    def places(self) -> list[str]:
        return [layer.place for layer in self.layers]

    def takes(self, swept_key: str) -> bool:
        return any(self._key_of(layer, swept_key) for layer in self.layers)

    def sweepable(self) -> set[str]:
        return {
            f"{_PREFIX}{scope}{key}"
            for layer in self.layers
            for key in layer.kind.model_fields
            for scope in ("", f"{layer.kind.name}.", f"{self.name}.")
        }

    def build(self, swept: Mapping[str, Any]) -> tuple[Defense, ...]:
        faults: list[Fault] = []
        defenses = []
        for layer in self.layers:
            own = {key: swept[name] for name in swept if (key := self._key_of(layer, name))}
            with collect_into(faults):
                defenses.append(validated(layer.kind, {**layer.values, **own}, layer.place))
        raise_faults(faults)
        return tuple(defenses)

    def _key_of(self, layer: _StackedDefense, swept_key: str) -> str | None:
        """Return the layer's own key that a swept key sets, if any.

        `defenses.KEY` is for every defence that has the key, and `defenses.NAME.KEY` for one.
        """
        scope, _, key = swept_key.removeprefix(_PREFIX).rpartition(".")
        is_meant = is_defense_key(swept_key) and scope in ("", layer.kind.name, self.name)
        return key if is_meant and key in layer.kind.model_fields else None


def is_defense_key(swept_key: str) -> bool:
    return swept_key.startswith(_PREFIX)


def _layer(table: Mapping[str, Any], base: Path, place: str) -> _StackedDefense:
    values = dict(table)
    name, at = values.pop("name", None), f"{place}.name"
    if not isinstance(name, str):
        raise InputError.at(at, "it is missing, or is not text", suggest("", DEFENSES))
    if is_code_reference(name):
        return _StackedDefense(load_subclass(UserCode.read(name, base, at), Defense), values, place)
    if name == UNDEFENDED:
        raise InputError.at(at, "the undefended arm is always audited", "Remove this table")
    if name not in DEFENSES:
        raise InputError.at(at, f"there is no defence '{name}'", suggest(name, DEFENSES))
    return _StackedDefense(DEFENSES[name], values, place)
