"""Printing, and exit statuses."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from enum import IntEnum

from rich.console import Console

from fedaudit.support.files import TolerantStream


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
    """Return a console that reads no text as markup.

    Results go to stdout, and progress and errors to stderr.
    """
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(to: Console, line: str = "", style: str | None = None) -> None:
    """Print one line, in which a user's text cannot move the cursor or start another."""
    printable = "".join(letter if letter.isprintable() else "?" for letter in line)
    to.print(printable, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(console(stderr=True), f"Note: {record.getMessage()}")


@contextmanager
def showing_notes() -> Iterator[None]:
    """Print what fedaudit logs while the block lasts."""
    logger, handler = logging.getLogger("fedaudit"), _Notes()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def tolerant_streams() -> Iterator[None]:
    """Keep a closed pipe, a full disk or a terminal that lacks ε from ending a run."""
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    out, errors = (TolerantStream(stream or io.StringIO()) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(errors):
        try:
            yield
        except SystemExit as ending:
            out.flush()
            # A reader may stop reading, but a file that is cut short is no success.
            if out.error and not isinstance(out.error, BrokenPipeError):
                say(console(stderr=True), f"error: the output was lost: {out.error.strerror}.")
                sys.exit(ending.code or Status.BAD_INPUT)
            raise
