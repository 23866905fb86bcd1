"""`fedaudit init`: look at the data, say what is there, and write a spec that runs."""

import os
import shlex
import tempfile
from pathlib import Path

from rich.console import Console

from fedaudit.cli.starter_spec import starter_data, starter_spec
from fedaudit.data.load import load_dataset
from fedaudit.data.naming import listing, plural
from fedaudit.data.sources.opening import DIGITS
from fedaudit.data.survey import Survey, survey
from fedaudit.errors import InputError

DEFAULT_SPEC = Path("audit.toml")
_NOTABLE_IMBALANCE = 3
_NAMES_SHOWN = 12


def write_starter_spec(data: Path, out: Path | None, console: Console) -> None:
    out = out or DEFAULT_SPEC
    if os.path.lexists(out):
        raise _exists(out)
    here = _source(data, Path())
    with tempfile.TemporaryDirectory(prefix="fedaudit-", ignore_cleanup_errors=True) as store:
        found = survey(here, Path(), Path(store))
        settings = starter_data(here, found)
        dataset = load_dataset(settings, Path(), 0, Path(store))
        settings = settings.model_copy(update={"source": _source(data, out.parent)})
        _create(out, starter_spec(settings, found, dataset))
    lines = [
        *_findings(found),
        *(f"Warning: {warning}" for warning in dataset.warnings),
        "",
        f"Wrote {out}. Read it, mend any wrong guess, and then:",
        f"  fedaudit run {shlex.quote(str(out))} --out report",
    ]
    for line in lines:
        printable = "".join(letter if letter.isprintable() else "?" for letter in line)
        console.print(printable, markup=False, emoji=False, highlight=False, soft_wrap=True)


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
    try:
        content = text.encode()
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("xb") as file:
            file.write(content)
    except UnicodeError:
        raise InputError.at(out, "the path of the data is not valid text", "Rename it") from None
    except OSError as error:
        if os.path.lexists(out) and isinstance(error, FileExistsError):
            raise _exists(out) from None
        cause = f"it cannot be written: {error.strerror}"
        raise InputError.at(out, cause, "Give another path with --out") from None


def _exists(out: Path) -> InputError:
    cause = "it exists already, and init never overwrites"
    return InputError.at(out, cause, "Give a new file's path with --out")


def _findings(found: Survey) -> list[str]:
    kind = "record" if found.image_size is None else "image"
    lines = [f"Found {found.layout}, with {plural(found.records, kind)}."]
    for guess in found.guesses:
        value = listing(guess.value, _NAMES_SHOWN) if isinstance(guess.value, list) else guess.value
        lines.append(f"Guessed {guess.key}: {value} ({guess.reason}).")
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


def _counted(counts: dict[str, int]) -> str:
    return listing([f"{name} ({count:,})" for name, count in counts.items()], _NAMES_SHOWN)
