"""Errors that are no bug of fedaudit, and so are shown without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Self


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong with the input: where, why, and what to do about it."""

    place: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause.rstrip('.')}. {self.remedy.rstrip('.')}."


class InputError(ValueError):
    """Bad input, with every fault that was found. The command line exits with status 2."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults

    @classmethod
    def at(cls, place: object, cause: str, remedy: str) -> Self:
        """Return the error for one fault: where it is, what is wrong, and what to do."""
        return cls(Fault(str(place), cause, remedy))

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


class RunError(RuntimeError):
    """A worker died, or memory or disk ran out. Its text is for the user, with no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}. Finished jobs are kept, so the next run resumes."


def raise_faults(faults: Iterable[Fault]) -> None:
    """Raise one error for all the distinct faults, if there are any."""
    if distinct := tuple(dict.fromkeys(faults)):
        raise InputError(*distinct)


@contextmanager
def collect_into(faults: list[Fault]) -> Iterator[None]:
    """Keep going after bad input, so that the user hears of all of it at once."""
    try:
        yield
    except InputError as error:
        faults.extend(error.faults)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a remedy for a name that is not among the choices."""
    names = sorted(choices)
    if nearest := get_close_matches(word.lower(), names, n=1):
        return f"Use '{nearest[0]}', if that is what you meant"
    return f"Use one of: {', '.join(names)}" if names else "Remove it"


def missing_extra(place: object, need: str, extra: str) -> InputError:
    """Return the error for a feature whose optional dependency is not installed."""
    return InputError.at(
        place,
        f"{need} needs the '{extra}' extra, which is not installed",
        f"In your clone of fedaudit, run: pip install -c constraints.txt '.[{extra}]'",
    )
