"""`fedaudit init`: look at the data, say what is there, and write a spec that runs."""

import os
import shlex
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from rich.console import Console

from fedaudit.cli.output import say
from fedaudit.cli.starter_spec import starter_data, starter_spec
from fedaudit.data.dataset import Dataset
from fedaudit.data.load import load_dataset
from fedaudit.data.naming import listing, plural
from fedaudit.data.settings import DataSettings
from fedaudit.data.sources.opening import DIGITS
from fedaudit.data.survey import SourceSummary, guess_keys, survey
from fedaudit.data.tables.guessing import Choices, Guess
from fedaudit.data.twins import twin_warning
from fedaudit.questions.membership.settings import FEWEST_UNITS
from fedaudit.support.arrays import Array
from fedaudit.support.errors import InputError
from fedaudit.support.files import write_file
from fedaudit.support.outputs import check_writable
from fedaudit.support.seeding import stream
from fedaudit.support.usercode import is_code_reference
from fedaudit.tasks.registry import task_class
from fedaudit.tasks.settings import TaskSettings

DEFAULT_SPEC = Path("audit.toml")
_NOTABLE_IMBALANCE = 3
_NAMES_SHOWN = 12
_NO_SPEC = (
    "No spec was written. To choose for yourself, give --label, --group, --site or --text a "
    'column\'s name, or "" for none, or name the --task. The keys data.table, data.sheet, '
    "data.columns, data.encoding, data.date_order, data.missing and data.blank_labels are options "
    "of init too."
)


def write_starter_spec(
    data: Path,
    out: Path | None,
    console: Console,
    choices: Mapping[str, str | list[str] | None] | None = None,
) -> None:
    """Write a spec for the data, and print each guess and what was found.

    Args:
        data: The source.
        out: The spec to write, which must not exist.
        console: Where to print.
        choices: The `task` and the keys of `[data]` that the user gave, with "" for no such column.
    """
    out = out or DEFAULT_SPEC
    if os.path.lexists(out):
        raise _exists(out)
    check_writable(out.parent)
    here = _source(data, Path())
    named = {key: value for key, value in (choices or {}).items() if value is not None}
    with tempfile.TemporaryDirectory(prefix="fedaudit-", ignore_cleanup_errors=True) as store:
        try:
            _settings(here, named)
            guesses = guess_keys(here, Path(), named, Path(store))
            _say(console, map(_guessed, guesses))
            task, settings = _settings(here, named | {guess.key: guess.value for guess in guesses})
            reads = task_class(task, Path()).reads
            found = survey(settings, Path(), Path(store), reads)
            settings = starter_data(settings, found)
            # Nothing that init writes depends on the tokens, so it fetches no model.
            dataset = load_dataset(settings, Path(), 0, Path(store), reads, _no_tokens)
        except InputError:
            _say(console, [_NO_SPEC])
            raise
        settings = settings.model_copy(update={"source": _source(data, out.parent)})
        name = _source(Path(task.name), out.parent) if is_code_reference(task.name) else task.name
        _create(out, starter_spec(name, settings, {guess.key for guess in guesses}, found, dataset))
    twins = twin_warning(dataset, stream(0, "data", "twins"))
    warnings = (*dataset.warnings, *_parted(dataset), *twins, *_too_few(dataset))
    lines = [
        *_findings(found, dataset),
        *(f"Warning: {warning}" for warning in warnings),
        "",
        f"Wrote {out}. Read it, mend any wrong guess, and then:",
        f"  fedaudit run {shlex.quote(str(out))} --out report",
    ]
    _say(console, lines)


def _settings(source: str, choices: Choices) -> tuple[TaskSettings, DataSettings]:
    """Check the choices as settings. A task that this version lacks is refused, never replaced."""
    keys = {key: value for key, value in choices.items() if value or (key, value) == ("group", "")}
    try:
        task = TaskSettings.model_validate({"name": keys.pop("task", "classification")})
        return task, DataSettings.model_validate({"source": source, **keys})
    except ValidationError as error:
        fault = error.errors()[0]
        key = "task" if fault["loc"][:1] == ("name",) else "".join(map(str, fault["loc"][:1]))
        cause = fault["msg"].removeprefix("Value error, ")
        raise InputError.at(f"--{key}", cause, "Give this option another value") from None


def _no_tokens(texts: list[str]) -> Array:
    return np.array([[zlib.crc32(text.encode()) >> 1] for text in texts], np.int32)


def _say(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        say(console, line)


def _source(data: Path, base: Path) -> str:
    """Return the data's path as a spec in the folder `base` names it."""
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


def _findings(found: SourceSummary, dataset: Dataset) -> list[str]:
    kind = "record" if found.image_size is None else "volume" if found.slices > 1 else "image"
    lines = [f"Found {found.layout}, with {plural(found.records, kind)}."]
    if found.has_masks:
        names = dataset.target_names
        lines.append(f"{plural(len(names), 'class')} in the masks: {listing(names, _NAMES_SHOWN)}.")
    elif found.targets:
        lines.append(
            f"{plural(len(found.targets), 'target')}: {listing(found.targets, _NAMES_SHOWN)}."
        )
    else:
        lines.append(f"{plural(len(found.classes), 'class')}: {_counted(found.classes)}.")
    if not found.targets and found.imbalance >= _NOTABLE_IMBALANCE:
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
    elif found.slices > 1:
        lines.append("No group column: each volume is taken to come from a different person.")
    else:
        lines.append("No group column: each record is taken to come from a different person.")
    return lines


def _parted(dataset: Dataset) -> list[str]:
    if not dataset.parted_people:
        return []
    return [f'{dataset.parted_people} No audit passes until you do, or set data.group = "".']


def _too_few(dataset: Dataset) -> list[str]:
    if (units := len(np.unique(dataset.units[dataset.train]))) >= FEWEST_UNITS:
        return []
    return [
        f"With {plural(units, 'record' if dataset.groups is None else 'group')} to train on, the "
        f"spec will not run: a membership audit takes at least {FEWEST_UNITS}. Add more people."
    ]


def _counted(counts: dict[str, int]) -> str:
    return listing([f"{name} ({count:,})" for name, count in counts.items()], _NAMES_SHOWN)
