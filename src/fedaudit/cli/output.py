"""Printing, and exit statuses."""

from enum import IntEnum

from rich.console import Console


class Status(IntEnum):
    DONE = 0
    BUG = 1
    BAD_INPUT = 2
    FAILED = 3
    INCONCLUSIVE = 4
    INTERRUPTED = 130


def status_of(verdict: str | None) -> Status:
    return {"fail": Status.FAILED, "inconclusive": Status.INCONCLUSIVE}.get(
        verdict or "", Status.DONE
    )


def console(*, stderr: bool = False) -> Console:
    """One that takes no text for markup. Results go to stdout; progress and errors to stderr."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(to: Console, line: str = "", style: str | None = None) -> None:
    """Print one line, in which a user's text cannot move the cursor or start another."""
    printable = "".join(letter if letter.isprintable() else "?" for letter in line)
    to.print(printable, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)
