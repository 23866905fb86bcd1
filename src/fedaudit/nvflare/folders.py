"""Where a job's recordings go."""

import os
import secrets
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

from fedaudit.support.errors import InputError

_SIMULATED_JOB = "simulate_job"
_RUN_FILE = "fedaudit-run.txt"


def absolute_folder(directory: str | os.PathLike[str]) -> str:
    """Return a recorder's folder as text, and refuse one that would lie in NVFlare's workspace."""
    folder = os.fspath(directory)
    if not (Path(folder).is_absolute() or folder.startswith("~")):
        cause = f"'{folder}' would lie in NVFlare's workspace, which the next simulation erases"
        raise InputError.at("directory", cause, "Give an absolute path")
    return folder


def run_name(fl_ctx: FLContext) -> str:
    """Return a name that all the sites of this run share, and that no other run has.

    All simulations have one job id, and may start a site anew for each task. So the name is kept
    in the simulator's workspace, which each simulation empties first.
    """
    job = str(fl_ctx.get_job_id())
    if job != _SIMULATED_JOB:
        return job
    # The simulator keeps each site's workspace inside its own.
    path = Path(fl_ctx.get_prop(FLContextKey.ARGS).workspace).parent / _RUN_FILE
    with FileLock(path.with_suffix(".lock")):
        if not path.exists() or not path.read_text():
            path.write_text(f"simulated-{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}")
        return path.read_text()
