"""The four files of a report, and how a later run tells them from the user's own.

The page ends with a comment that holds a digest of each of the others, and its own seal. Releases
up to 0.2 wrote no such comment, so their files are known by their form and their time.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from fedaudit.questions.results import AuditResult
from fedaudit.report.markdown import summary_markdown
from fedaudit.report.spreadsheet import findings_csv
from fedaudit.support.errors import Fault, InputError, collect_into, raise_faults
from fedaudit.support.files import MAX_RESULT_BYTES, new_folder, read_limited, replacing
from fedaudit.support.outputs import FileKind, content_digest, is_edited_after

JSON, PAGE, FINDINGS, SUMMARY = FILE_NAMES = (
    "report.json",
    "report.html",
    "findings.csv",
    "summary.md",
)
_LISTED = re.compile(r"^file (\S+) sha256:([0-9a-f]{64})$", re.MULTILINE)
_OLD_SUMMARY_ENDS = ("another attack may do better.\n", "95% interval.\n", "</details>\n")


def sealed_page(page: str, others: Mapping[str, str]) -> str:
    """Return the page with the comment that vouches for it and for the other files' contents."""
    lines = [f"file {name} sha256:{content_digest(text.encode())}" for name, text in others.items()]
    kind = _KINDS[PAGE]
    return kind.sealed("\n".join([page, "<!--", *lines, kind.seal, "-->", ""]).encode()).decode()


def check_report_folder(folder: Path, inputs: Collection[Path] = ()) -> None:
    """Raise `InputError`, with a fault for each file in the way, unless a report may go there."""
    faults: list[Fault] = []
    for name, kind in _KINDS.items():
        with collect_into(faults):
            kind.check(folder / name, inputs)
    raise_faults(faults)


def write_report_folder(folder: Path, contents: Mapping[str, str]) -> None:
    """Write the files, all as drafts before any of them replaces an earlier one."""
    check_report_folder(folder)
    try:
        with new_folder(folder), ExitStack() as drafts:
            for name, content in contents.items():
                draft = drafts.enter_context(replacing(folder / name))
                draft.write(content.encode())
                draft.flush()
    except OSError as error:
        cause = f"the report cannot be written there: {error.strerror}"
        raise InputError.at(folder, cause, "Give another folder with --out") from None


def _is_report_file(has_form: Callable[[Path], bool], path: Path) -> bool:
    page = path.with_name(PAGE)
    listed: dict[str, str] = (
        dict(_LISTED.findall(_text(page).rpartition("<!--")[2])) if page.is_file() else {}
    )
    if path.name in listed:
        return listed[path.name] == content_digest(read_limited(path, MAX_RESULT_BYTES))
    return has_form(path) and not is_edited_after(path, map(path.with_name, FILE_NAMES))


def _is_json(path: Path) -> bool:
    stored = json.loads(_text(path))
    known = AuditResult.model_fields.keys() | AuditResult.model_computed_fields.keys()
    return bool({"schema_version", "arms", "provenance"} <= stored.keys() <= known)


def _is_page(path: Path) -> bool:
    text = _text(path).strip()
    return "<title>Privacy audit: " in text and text.endswith("</html>")


def _is_findings(path: Path) -> bool:
    header, *rows = csv.reader(io.StringIO(_text(path)))
    has_columns = header[0] == "defense" and header[-2:] == ["is_baseline", "skipped"]
    is_even = all(len(row) == len(header) for row in rows)
    return (has_columns and is_even) or _renders_to(findings_csv, path)


def _is_summary(path: Path) -> bool:
    text = _text(path)
    is_old = text.startswith("## fedaudit: ") and text.endswith(_OLD_SUMMARY_ENDS)
    return is_old or _renders_to(summary_markdown, path)


def _renders_to(render: Callable[[AuditResult], str], path: Path) -> bool:
    """Tell whether the file can be made again from the `report.json` beside it."""
    result = AuditResult.model_validate_json(_text(path.with_name(JSON)))
    return render(result).replace("\r\n", "\n") == _text(path)


def _text(path: Path) -> str:
    return read_limited(path, MAX_RESULT_BYTES).decode(errors="replace").replace("\r\n", "\n")


_KINDS = {
    JSON: FileKind("report", partial(_is_report_file, _is_json)),
    PAGE: FileKind("report page", partial(_is_report_file, _is_page)),
    FINDINGS: FileKind("table of findings", partial(_is_report_file, _is_findings)),
    SUMMARY: FileKind("summary", partial(_is_report_file, _is_summary)),
}
