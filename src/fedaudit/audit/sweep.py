"""The arms of a spec: every combination of the swept values, for every defence."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fedaudit.audit.defense_stacks import DefenseStack, is_defense_key
from fedaudit.audit.spec import Spec
from fedaudit.audit.spec_document import sweepable_keys, with_values
from fedaudit.federation.defense import Defense
from fedaudit.support.documents import validated
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest

MAX_ARMS = 1000


@dataclass(frozen=True)
class ArmSpec:
    stack: DefenseStack
    swept: Mapping[str, Any]
    """The swept keys that concern this arm."""
    spec: Spec
    defenses: tuple[Defense, ...]


def arm_specs(spec: Spec) -> list[ArmSpec]:
    """Return the arms: at each point of the sweep, the undefended one and then the defences."""
    stacks = read_stacks(spec)
    _check_sweep(spec, stacks)
    written = spec.model_dump(exclude_unset=True)
    faults: list[Fault] = []
    arms = []
    for point in _combinations(spec.sweep, [key for key in spec.sweep if not is_defense_key(key)]):
        swept_spec = spec
        with collect_into(faults):
            swept_spec = validated(type(spec), with_values(written, point)).relative_to(spec.base)
        for stack in stacks:
            for own in _combinations(spec.sweep, list(filter(stack.takes, spec.sweep))):
                with collect_into(faults):
                    defenses = stack.build(own)
                    arms.append(
                        ArmSpec(stack, point | own, _suited(swept_spec, defenses), defenses)
                    )
    raise_faults(faults)
    return arms


def _suited(spec: Spec, defenses: Sequence[Defense]) -> Spec:
    """Return the spec with `data.for_proof` set, if one of the defences may state an ε."""
    may_prove = any(type(own).guarantees is not Defense.guarantees for own in defenses)
    if not may_prove or spec.data.for_proof is not None or not spec.data.may_fit_columns:
        return spec
    return spec.model_copy(update={"data": spec.data.model_copy(update={"for_proof": True})})


def read_stacks(spec: Spec) -> list[DefenseStack]:
    faults: list[Fault] = []
    stacks = [DefenseStack()]
    for index, table in enumerate(spec.defenses):
        with collect_into(faults):
            stacks.append(DefenseStack.read(table, spec.base, f"defenses[{index}]"))
    if faults and not any(map(is_defense_key, spec.sweep)):
        for stack in stacks:
            with collect_into(faults):
                stack.build({})
    raise_faults(faults)
    return stacks


def _combinations(sweep: Mapping[str, Sequence[Any]], keys: list[str]) -> Iterator[dict[str, Any]]:
    for values in product(*(sweep[key] for key in keys)):
        yield dict(zip(keys, values, strict=True))


def _check_sweep(spec: Spec, stacks: Sequence[DefenseStack]) -> None:
    known = sweepable_keys().union(*(stack.sweepable() for stack in stacks))
    faults = [
        Fault(f'sweep."{key}"', "it is no key that this spec can sweep", _remedy(key, known))
        for key in spec.sweep
        if key not in known
    ]
    arms = sum(
        math.prod(
            len(values)
            for key, values in spec.sweep.items()
            if not is_defense_key(key) or stack.takes(key)
        )
        for stack in stacks
    )
    if arms > MAX_ARMS:
        cause = f"it makes {arms:,} arms, and the limit is {MAX_ARMS:,}"
        raise InputError(*faults, Fault("sweep", cause, "Sweep fewer values, or split the spec"))
    faults += [
        Fault(f'sweep."{key}"', "it lists a value twice", "Give each value once")
        for key, values in spec.sweep.items()
        if any(value in values[:place] for place, value in enumerate(values[:MAX_ARMS]))
    ]
    raise_faults(faults)


def _remedy(key: str, known: set[str]) -> str:
    full = [name for name in known if name.endswith(f".{key}")]
    remedy = suggest(min(full, key=len) if full else key, known)
    is_long = len(remedy) > 200
    return 'Name a table and its key, as in "federation.rounds"' if is_long else remedy
