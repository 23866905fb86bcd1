"""An audit's result, with the means to show, store and read it."""

import html
import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import ValidationError

from fedaudit.questions.results import AuditResult
from fedaudit.report.escaping import printable
from fedaudit.report.markdown import summary_markdown
from fedaudit.report.page.document import report_html
from fedaudit.report.spreadsheet import columns_of, findings_csv, rows_of
from fedaudit.support.errors import Fault, InputError
from fedaudit.support.files import MAX_RESULT_BYTES, new_folder, read_limited, replacing

if TYPE_CHECKING:
    import pandas as pd

FILE_NAMES = ("report.json", "report.html", "findings.csv", "summary.md")
_OTHER_FOLDER = "Give another folder with --out"
_VERSION = 1
_FAULTS_SHOWN = 5
_REMEDY = "Give a report.json as fedaudit wrote it, or the folder that holds one"


class Report(AuditResult):
    """What an audit found. It shows itself in a notebook."""

    @classmethod
    def of(cls, result: AuditResult) -> Self:
        return cls(**dict(result))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """From a `report.json`, or the folder that holds one. Raises `InputError` if it is none."""
        path = Path(path)
        try:
            path = path / FILE_NAMES[0] if path.is_dir() else path
            return cls.model_validate(_parse(path, read_limited(path, MAX_RESULT_BYTES)))
        except OSError as error:
            raise InputError.at(path, f"it cannot be read: {error.strerror}", _REMEDY) from None
        except ValidationError as error:
            faults = (
                Fault(printable(f"{path}: {'.'.join(map(str, one['loc']))}"), one["msg"], _REMEDY)
                for one in error.errors()[:_FAULTS_SHOWN]
            )
            raise InputError(*faults) from None

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write `report.json`, `report.html`, `findings.csv` and `summary.md`.

        All four are on disk as drafts before any replaces an earlier file.
        """
        folder = Path(folder)
        check_writable(folder)
        contents = (self.to_json(), self.to_html(), findings_csv(self), self.to_markdown())
        try:
            with new_folder(folder), ExitStack() as drafts:
                for name, content in zip(FILE_NAMES, contents, strict=True):
                    draft = drafts.enter_context(replacing(folder / name))
                    draft.write(content.encode())
                    draft.flush()
        except OSError as error:
            raise _unwritable(folder, error) from None

    def to_json(self) -> str:
        """Without the pictures, since `report.json` holds no record."""
        pictures = {
            number: {"exhibits": {i for i, one in enumerate(arm.exhibits) if one.kind == "picture"}}
            for number, arm in enumerate(self.arms)
        }
        return self.model_dump_json(indent=1, exclude={"arms": pictures}) + "\n"

    def to_html(self) -> str:
        """One page, with no script and no request to the network."""
        return report_html(self)

    def to_markdown(self) -> str:
        """A summary for a pull request."""
        return summary_markdown(self)

    def to_frame(self) -> "pd.DataFrame":
        """A row a figure, with the columns of `findings.csv`."""
        import pandas as pd

        return pd.DataFrame(rows_of(self), columns=columns_of(self))

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe sandbox title="fedaudit report" srcdoc="{html.escape(self.to_html())}" '
            'style="width: 100%; height: 46rem; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<Report: verdict {self.verdict}, arms {len(self.arms)}>"


def check_writable(folder: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless a report can be written there. It leaves nothing behind."""
    folder = Path(folder)
    try:
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError.at(folder, f"{nearest} is not a folder", _OTHER_FOLDER)
        for name in FILE_NAMES:
            if (folder / name).is_dir():
                raise InputError.at(folder / name, "it is a folder", f"Move it. {_OTHER_FOLDER}")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(folder, error) from None


def _parse(path: Path, content: bytes) -> object:
    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    try:
        # Given bytes, json also takes the UTF-16 and the byte order marks that Windows leaves.
        stored = json.loads(content, parse_constant=refuse)
    except json.JSONDecodeError as error:
        cause = f"it is not JSON, or is cut short, at line {error.lineno}"
        raise InputError.at(path, cause, _REMEDY) from None
    except (ValueError, RecursionError) as error:
        raise InputError.at(path, f"it is not strict JSON ({error})", _REMEDY) from None
    version = stored.get("schema_version") if isinstance(stored, dict) else None
    if type(version) is not int or version < 1:
        raise InputError.at(path, "it has no schema_version, so it is no report", _REMEDY)
    if version > _VERSION:
        cause = f"its format is version {version}, and this fedaudit reads up to {_VERSION}"
        raise InputError.at(path, cause, "Upgrade fedaudit")
    return stored


def _unwritable(folder: Path, error: OSError) -> InputError:
    cause = f"the report cannot be written there: {error.strerror}"
    return InputError.at(folder, cause, _OTHER_FOLDER)
