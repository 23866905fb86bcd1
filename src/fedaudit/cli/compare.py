"""`fedaudit compare`: has leakage grown since an earlier report?"""

from pathlib import Path

from fedaudit.cli.output import Status, console
from fedaudit.report.comparison import compare
from fedaudit.report.markdown import comparison_markdown
from fedaudit.report.report import Report
from fedaudit.report.terminal import print_comparison
from fedaudit.support.errors import Fault, collect_into, raise_faults


def compare_reports(old: Path, new: Path, as_markdown: bool) -> Status:
    faults: list[Fault] = []
    reports = []
    for path in (old, new):
        with collect_into(faults):
            reports.append(Report.read(path))
    raise_faults(faults)
    comparison = compare(*reports)
    if as_markdown:
        print(comparison_markdown(comparison), end="")
    else:
        print_comparison(comparison, console())
    if comparison.has_failed:
        return Status.FAILED
    return Status.INCONCLUSIVE if comparison.is_inconclusive else Status.DONE
