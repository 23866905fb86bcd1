"""`fedaudit init`: look at the data, say what is there, and write a spec that runs."""

import os
import shlex
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from rich.console import Console

from fedaudit.cli.output import say
from fedaudit.cli.starter_spec import starter_data, starter_spec
from fedaudit.data.dataset import Dataset
from fedaudit.data.load import load_dataset
from fedaudit.data.naming import listing, plural
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.opening import DIGITS
from fedaudit.data.survey import Survey, guess_keys, survey
from fedaudit.data.tables.guessing import Guess
from fedaudit.questions.membership.settings import FEWEST_UNITS
from fedaudit.support.errors import InputError
from fedaudit.support.files import write_file

DEFAULT_SPEC = Path("audit.toml")
_NOTABLE_IMBALANCE = 3
_NAMES_SHOWN = 12
_NO_SPEC = (
    "No spec was written. To choose the columns yourself, give --label, --group or --site a "
    'column\'s name, or "" for none.'
)


def write_starter_spec(
    data: Path, out: Path | None, console: Console, columns: Mapping[str, str | None] | None = None
) -> None:
    """`columns` has the label, group and site that the user named, with "" for none."""
    out = out or DEFAULT_SPEC
    if os.path.lexists(out):
        raise _exists(out)
    here = _source(data, Path())
    named = {key: name for key, name in (columns or {}).items() if name is not None}
    guesses = guess_keys(here, Path(), named)
    _say(console, map(_guessed, guesses))
    settings = DataSettings.model_validate(
        {"source": here}
        | {key: name for key, name in named.items() if name}
        | {guess.key: guess.value for guess in guesses}
    )
    with tempfile.TemporaryDirectory(prefix="fedaudit-", ignore_cleanup_errors=True) as store:
        try:
            found = survey(settings, Path(), Path(store))
            settings = starter_data(settings, found)
            dataset = load_dataset(settings, Path(), 0, Path(store))
        except InputError:
            _say(console, [_NO_SPEC])
            raise
        settings = settings.model_copy(update={"source": _source(data, out.parent)})
        _create(out, starter_spec(settings, {guess.key for guess in guesses}, found, dataset))
    lines = [
        *_findings(found),
        *(f"Warning: {warning}" for warning in (*dataset.warnings, *_too_few(dataset))),
        "",
        f"Wrote {out}. Read it, mend any wrong guess, and then:",
        f"  fedaudit run {shlex.quote(str(out))} --out report",
    ]
    _say(console, lines)


def _say(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        say(console, line)


def _source(data: Path, base: Path) -> str:
    """The data as a spec in the folder `base` names it."""
    if str(data) == DIGITS and not data.exists():
        return DIGITS
    path, base = data.absolute().parent.resolve() / data.name, base.resolve()
    is_near = path.anchor == base.anchor and os.path.commonpath([path, base]) != str(
        Path(path.anchor)
    )
    source = Path(os.path.relpath(path, base) if is_near else path).as_posix()
    return f"./{source}" if source == DIGITS else source


def _create(out: Path, text: str) -> None:
    if os.path.lexists(out):
        raise _exists(out)
    try:
        write_file(out, text.encode())
    except UnicodeError:
        raise InputError.at(out, "the path of the data is not valid text", "Rename it") from None


def _exists(out: Path) -> InputError:
    cause = "it exists already, and init never overwrites"
    return InputError.at(out, cause, "Give a new file's path with --out")


def _guessed(guess: Guess) -> str:
    value = listing(guess.value, _NAMES_SHOWN) if isinstance(guess.value, list) else guess.value
    return f"Guessed {guess.key}: {value} ({guess.reason})."


def _findings(found: Survey) -> list[str]:
    kind = "record" if found.image_size is None else "image"
    lines = [f"Found {found.layout}, with {plural(found.records, kind)}."]
    lines.append(f"{plural(len(found.classes), 'class')}: {_counted(found.classes)}.")
    if found.imbalance >= _NOTABLE_IMBALANCE:
        lines.append(
            f"The classes are imbalanced: the largest is {found.imbalance:.0f} times the smallest. "
            f"Always guessing it scores {max(found.classes.values()) / found.records:.0%}."
        )
    if found.sites:
        lines.append(f"{plural(len(found.sites), 'site')}: {_counted(found.sites)}.")
    else:
        lines.append("No site column: the records will be shared among clients at random.")
    if found.groups:
        each = found.records / found.groups
        lines.append(f"{plural(found.groups, 'group')}, of {each:.1f} records on average.")
    else:
        lines.append("No group column: each record is taken to come from a different person.")
    return lines


def _too_few(dataset: Dataset) -> list[str]:
    if (units := len(np.unique(dataset.units[dataset.train]))) >= FEWEST_UNITS:
        return []
    return [
        f"With {plural(units, 'record' if dataset.groups is None else 'group')} to train on, the "
        f"spec will not run: a membership audit takes at least {FEWEST_UNITS}. Add more people."
    ]


def _counted(counts: dict[str, int]) -> str:
    return listing([f"{name} ({count:,})" for name, count in counts.items()], _NAMES_SHOWN)
