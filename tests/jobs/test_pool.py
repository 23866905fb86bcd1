"""Worker processes: the same figures, clear failures, and nothing left behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.support import installation
from fedaudit.support.errors import InputError, RunError
from tests.jobs.jobs import (
    Fail,
    Gated,
    Tally,
    Where,
    assert_same,
    audit_of,
    recipe_in,
    wait_for,
    workers_of,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

# No `__main__` guard, and a job class that no worker can import, as in a notebook.
SCRIPT = """
import sys
from dataclasses import dataclass
from pathlib import Path
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from tests.jobs import jobs

@dataclass(frozen=True, eq=False)
class Gated(jobs.Gated):
    pass

folder = Path(sys.argv[1])
recipe = jobs.recipe_in(folder / "data")
try:
    with Runner(Cache(folder / "cache"), workers=2) as runner:
        runner.run([Gated(recipe, (jobs.Train(recipe, 0),), str(folder))])
except KeyboardInterrupt:
    sys.exit(130)
"""


def output_of(job, cache, progress=None):
    with Runner(cache, workers=1, progress=progress) as runner:
        return runner.run([job])[job]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_two_workers_give_the_figures_of_one_and_live_until_the_end(recipe, cache, tmp_path):
    (tmp_path / "meeting").mkdir()
    pair = [Where(recipe, number, str(tmp_path / "meeting"), company=2) for number in range(2)]
    later = [Where(recipe, number) for number in range(6)]
    audits = [audit_of(recipe), audit_of(recipe_in(tmp_path / "own", "own"))]
    with Runner(cache, workers=2) as runner:
        met, again, outputs = runner.run(pair), runner.run(later), runner.run(audits)
    for audit in audits:
        assert_same(outputs[audit], output_of(audit, Cache(tmp_path / "alone")))

    def workers(outputs):
        return {(int(out["process"]), int(out["dataset"])) for out in outputs.values()}

    assert len(workers(met)) == 2
    assert workers(again) <= workers(met), "a worker was started, or sent its data, twice"
    assert all(output["threads"] == 1 for output in met.values())
    assert all(has_ended(process) for process, _ in workers(met))


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("input", InputError, "model.name: it is wrong"),
        ("bug", ZeroDivisionError, "division by zero"),
        ("quit", RunError, "A worker died"),
        ("killed", RunError, "memory ran out.*fewer --workers"),
        ("exit", RunError, "A worker died"),
    ],
)
def test_what_stops_a_worker_reaches_the_caller(recipe, cache, how, error, message):
    before = workers_of(os.getpid())
    with Runner(cache, workers=2) as runner:
        with pytest.raises(error, match=message) as caught:
            runner.run([Fail(recipe, how)])
        assert workers_of(os.getpid()) == before
    assert how != "bug" or "jobs.py" in str(caught.value.__cause__), "the traceback is lost"


@pytest.mark.parametrize("ending", ["ctrl-c", "kill"])
@pytest.mark.slow
def test_a_stopped_run_leaves_no_worker_and_resumes_to_the_same_figures(tmp_path, cache, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "random.py").write_text("raise SystemExit('not the library')")
    # Other tests' imports have since added paths and variables, which enter the cache's keys.
    env = {k: v for k, v in os.environ.items() if not k.startswith(installation._STEERING)}
    env |= dict(installation._VARIABLES) | {"PYTHONPATH": os.pathsep.join(installation._PATH)}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py", tmp_path],
        env=env,
        cwd=tmp_path / "work",
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell starts its background jobs deaf to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        try:
            wait_for(lambda: any(tmp_path.glob("*.pid")) or script.poll() is not None)
            workers = psutil.Process(script.pid).children()
            if ending == "ctrl-c":
                os.killpg(script.pid, signal.SIGINT)
            else:
                script.kill()
            _, complaints = script.communicate(timeout=60)
        finally:
            script.kill()
    assert (script.returncode, complaints) == (130 if ending == "ctrl-c" else -9, b"")
    assert workers
    wait_for(lambda: all(has_ended(worker.pid) for worker in workers))

    recipe, tally = recipe_in(tmp_path / "data"), Tally()
    (tmp_path / "open").touch()
    job = Gated(recipe, audit_of(recipe).parts, str(tmp_path))
    assert_same(output_of(job, cache, tally), output_of(job, Cache(tmp_path / "fresh")))
    assert tally.begun == [(4, 1)]
