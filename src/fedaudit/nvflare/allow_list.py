"""NVFlare's list of the classes that a job without custom code may use."""

import json
import logging
from functools import wraps
from pathlib import Path
from typing import Any

from nvflare.app_common.default_component_policy import DEFAULT_CLASS_ALLOW_LIST

from fedaudit.support.files import write_file

PACKAGE = "fedaudit.nvflare."
_KEY = "class_allow_list"
_LOG = logging.getLogger("fedaudit")


def allow_recorder(job: Any) -> None:
    """Add the recorder to a simulated job's allow list, and log a reminder on export.

    A real server's list is its operator's to change.
    """
    simulate, export = job.simulator_run, job.export_job

    @wraps(simulate)
    def simulator_run(workspace: str, *args: Any, **options: Any) -> Any:
        _add_to_workspace(Path(workspace))
        return simulate(workspace, *args, **options)

    @wraps(export)
    def export_job(job_root: str, *args: Any, **options: Any) -> Any:
        result = export(job_root, *args, **options)
        if not any(Path(job_root, job.name).glob("*/custom/*")):
            _LOG.warning(
                "The job has no custom code, so the server runs it only if %r is in the %s of its "
                "local/resources.json.",
                PACKAGE,
                _KEY,
            )
        return result

    job.simulator_run, job.export_job = simulator_run, export_job


def _add_to_workspace(workspace: Path) -> None:
    own = workspace / "local" / "resources.json"
    file = own if own.exists() else own.with_suffix(".json.default")
    resources: dict[str, Any] = {"format_version": 2}
    if file.exists():
        resources = json.loads(file.read_text())
    allowed = resources.setdefault(_KEY, list(DEFAULT_CLASS_ALLOW_LIST))
    if PACKAGE not in allowed:
        allowed.append(PACKAGE)
        write_file(file, json.dumps(resources, indent=4).encode())
