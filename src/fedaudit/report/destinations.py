"""Checking every path that an audit will write to, before anything trains."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path

from fedaudit.report.exposed import EXPOSURE_LIST
from fedaudit.report.folder import check_report_folder
from fedaudit.report.pictures import PICTURE_PAGE
from fedaudit.support.errors import Fault, collect_into, raise_faults

OptionalPath = str | PathLike[str] | None


def check_destinations(
    inputs: Collection[Path],
    *,
    report: OptionalPath = None,
    exposed: OptionalPath = None,
    pictures: OptionalPath = None,
    passed_on: Collection[Path] = (),
) -> None:
    """Raise `InputError`, with every fault, unless all of these outputs may be written.

    Args:
        inputs: The files that the audit reads.
        report: The report's folder.
        exposed: The list of records by exposure.
        pictures: The page of records beside an attack's guesses.
        passed_on: Other paths that go to other people, and so must not hold the last two.
    """
    faults: list[Fault] = []
    shared, private = list(passed_on), set()
    if report is not None:
        shared.append(Path(report))
        with collect_into(faults):
            check_report_folder(Path(report), inputs)
    for option, kind, given in (
        ("--exposed", EXPOSURE_LIST, exposed),
        ("--pictures", PICTURE_PAGE, pictures),
    ):
        if given is None:
            continue
        with collect_into(faults):
            kind.check(Path(given), inputs)
            path = Path(given).resolve()
            if path in private:
                faults.append(Fault(option, "--exposed names the same file", "Give another path"))
            private.add(path)
            for place in shared:
                if path.is_relative_to(place.resolve()):
                    cause = f"it identifies records, and would lie in {place}, which gets passed on"
                    faults.append(Fault(option, cause, f"Give a path outside {place}"))
    raise_faults(faults)
