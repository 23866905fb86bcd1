"""The attacks of a question: the built-in ones, and those that a spec adds."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar, get_args

from fedaudit.attacks.attack import Attack
from fedaudit.federation.view import Access
from fedaudit.questions.registry import QUESTIONS
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults, suggest
from fedaudit.support.usercode import UserCode, is_code_reference, load_subclass

_Attack = TypeVar("_Attack", bound=Attack)


def with_own_attacks(
    question: str,
    built_in: Sequence[_Attack],
    extra_attacks: Sequence[str],
    base: Path,
    kinds: Sequence[type[_Attack]],
) -> tuple[_Attack, ...]:
    """Return the built-in attacks and the user's, each of which must extend one of `kinds`."""
    faults: list[Fault] = []
    attacks = list(built_in)
    for index, reference in enumerate(extra_attacks):
        place = f"{question}.extra_attacks[{index}]"
        with collect_into(faults):
            if not is_code_reference(reference):
                cause = f"'{reference}' names no Python file"
                raise InputError.at(place, cause, "Write file.py:name")
            attack = load_subclass(UserCode.read(reference, base, place), *kinds)()
            _require_observer(attack, question, place)
            if attack.name in {"answers", "signal", *(other.name for other in attacks)}:
                raise InputError.at(place, f"the name '{attack.name}' is taken", "Choose another")
            attacks.append(attack)
    raise_faults(faults)
    return tuple(attacks)


def _require_observer(attack: Attack, question: str, place: str) -> None:
    accesses = get_args(Access)
    if attack.needs not in accesses:
        cause = f"'{attack.name}' needs '{attack.needs}'"
        raise InputError.at(place, cause, suggest(str(attack.needs), accesses))
    is_query = attack.needs == "answers"
    allowed = [o for o in QUESTIONS[question].observers if (o == "outsider") == is_query]
    if attack.observer not in allowed:
        cause = f"the observer of '{attack.name}' is '{attack.observer}'"
        raise InputError.at(place, cause, suggest(str(attack.observer), allowed))
