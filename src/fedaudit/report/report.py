"""An audit's result, with the means to show, store and read it."""

import html
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import ValidationError

from fedaudit.audit.stored import upgraded
from fedaudit.questions.results import AuditResult
from fedaudit.report.escaping import printable
from fedaudit.report.folder import FINDINGS, JSON, PAGE, SUMMARY, sealed_page, write_report_folder
from fedaudit.report.markdown import summary_markdown
from fedaudit.report.page.document import report_html
from fedaudit.report.spreadsheet import columns_of, findings_csv, rows_of
from fedaudit.support.errors import Fault, InputError
from fedaudit.support.files import MAX_RESULT_BYTES, read_limited

if TYPE_CHECKING:
    import pandas as pd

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
        """Read a `report.json`, or the folder that holds one, or raise `InputError`."""
        path = Path(path)
        try:
            path = path / JSON if path.is_dir() else path
            stored = cls.model_validate(_parse(path, read_limited(path, MAX_RESULT_BYTES)))
            return cls.of(upgraded(stored))
        except OSError as error:
            raise InputError.at(path, f"it cannot be read: {error.strerror}", _REMEDY) from None
        except ValidationError as error:
            faults = (
                Fault(printable(f"{path}: {'.'.join(map(str, one['loc']))}"), one["msg"], _REMEDY)
                for one in error.errors()[:_FAULTS_SHOWN]
            )
            raise InputError(*faults) from None

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write `report.json`, `report.html`, `findings.csv` and `summary.md` into the folder.

        They replace an earlier report, and only once all four are whole.

        Raises:
            InputError: If a file of one of these names is the user's own, or has been edited.
        """
        write_report_folder(Path(folder), self._files())

    def to_json(self) -> str:
        """Return the text of `report.json`, which holds no record and so no picture."""
        pictures = {
            number: {"exhibits": {i for i, one in enumerate(arm.exhibits) if one.kind == "picture"}}
            for number, arm in enumerate(self.arms)
        }
        return self.model_dump_json(indent=1, exclude={"arms": pictures}) + "\n"

    def to_html(self) -> str:
        """Return the report as one page, with no script and no request to the network."""
        return self._files()[PAGE]

    def to_markdown(self) -> str:
        """Return a summary for a pull request."""
        return summary_markdown(self)

    def to_frame(self) -> "pd.DataFrame":
        """Return a data frame with a row for each figure, and the columns of `findings.csv`."""
        import pandas as pd

        return pd.DataFrame(rows_of(self), columns=columns_of(self))

    def _files(self) -> dict[str, str]:
        others = {JSON: self.to_json(), FINDINGS: findings_csv(self), SUMMARY: self.to_markdown()}
        return {PAGE: sealed_page(report_html(self), others), **others}

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles and the notebook's apart.
        return (
            f'<iframe sandbox title="fedaudit report" srcdoc="{html.escape(self.to_html())}" '
            'style="width: 100%; height: 46rem; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<Report: verdict {self.verdict}, arms {len(self.arms)}>"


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
