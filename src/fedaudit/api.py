"""Running an audit from Python."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

from fedaudit.audit.loading import SpecSource, files_of
from fedaudit.audit.plan import make_plan
from fedaudit.audit.recommend import Search
from fedaudit.audit.run import run_audit
from fedaudit.audit.spec import Spec
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.machine import local_devices
from fedaudit.jobs.runner import Progress, Runner
from fedaudit.models.finished import file_of
from fedaudit.questions.membership.game import MembershipGame
from fedaudit.questions.reconstruction.game import QUESTION, ReconstructionGame
from fedaudit.report import recommendation
from fedaudit.report.destinations import check_destinations
from fedaudit.report.exposed import write_exposed
from fedaudit.report.pictures import write_pictures
from fedaudit.report.report import Report
from fedaudit.site.finished import plan_finished_model
from fedaudit.support.errors import InputError

AnyPath = str | PathLike[str]


def run(
    spec: Spec | SpecSource,
    out: AnyPath | None = None,
    *,
    workers: int | None = None,
    device: str = "cpu",
    ray: str | None = None,
    cache: AnyPath | None = None,
    progress: Progress | None = None,
    exposed: AnyPath | None = None,
    pictures: AnyPath | None = None,
) -> Report:
    """Audit a federation, as `fedaudit run` does. A failed policy is a result, not an exception.

    Args:
        spec: What `load_spec` takes, or what it gave.
        out: A folder to write the report to. An earlier report stays until this one is whole.
        workers: Processes to use. By default, as many as the cores and the memory allow.
        device: `cpu`, `cuda`, or a list of GPUs such as `cuda:0,cuda:1`.
        ray: The address of a running Ray cluster to use in place of this machine.
        cache: Where to keep finished jobs. By default, `$FEDAUDIT_CACHE` or the user's cache.
        progress: Told as jobs begin and finish.
        exposed: A CSV file to list the records in, the most exposed first.
        pictures: An HTML file to show records in, beside their reconstructions.

    Returns:
        The report, whose `verdict` says whether the policy is met.

    Raises:
        InputError: Before any training, with every fault in the spec, the data and the model.
    """
    check_destinations(files_of(spec), report=out, exposed=exposed, pictures=pictures)
    store = _cache_beside(out, cache)
    with Runner(store, workers, device, ray, progress) as runner:
        plan = make_plan(spec, store.data_folder)
        listed = plan.game_for("--exposed", "membership", MembershipGame) if exposed else None
        shown = plan.game_for("--pictures", QUESTION, ReconstructionGame) if pictures else None
        report = _written(Report.of(run_audit(plan, runner, device)), out)
        if exposed and listed:
            write_exposed(Path(exposed), listed[1], listed[0], runner, store.data_folder)
        if pictures and shown:
            write_pictures(Path(pictures), shown[1], runner)
    return report


def recommend(
    spec: Spec | SpecSource,
    out: AnyPath | None = None,
    *,
    budget: float = 10,
    workers: int | None = None,
    device: str = "cpu",
    ray: str | None = None,
    cache: AnyPath | None = None,
    progress: Progress | None = None,
    tell: Callable[[str], None] = lambda line: None,
) -> Report:
    """Search for the least costly way to meet the policy, as `fedaudit recommend` does.

    Args:
        spec: What `load_spec` takes, or what it gave. It needs a policy.
        out: A folder for the report and `recommended.toml`. For a private training it also gets
            the folder `deploy`, with what the sites need.
        budget: Minutes for the search and its confirmation.
        workers, device, ray, cache, progress: As in `run`.
        tell: Is given a line about each training and audit of the search.

    Returns:
        The audit of the choice, or of the unchanged spec if there is none. See its
        `recommendation`.
    """
    if not budget > 0:
        raise InputError.at("--budget", f"it is {budget:g}", "Give a number of minutes above 0")
    if out is not None:
        inputs = files_of(spec)
        check_destinations(inputs, report=out)
        recommendation.check_files(Path(out), inputs)
    store = _cache_beside(out, cache)
    with Runner(store, workers, device, ray, progress) as runner:
        loaded = make_plan(spec, store.data_folder).spec
        outcome = Search(
            loaded,
            runner,
            store.data_folder,
            device,
            60 * budget,
            lambda trial: tell(recommendation.trial_line(trial)),
        ).run()
    report = Report.of(recommendation.result_of(outcome, loaded))
    if out is not None:
        recommendation.write_spec(outcome, loaded, Path(out))
    return _written(report, out)


def audit_finished_model(
    weights: object,
    spec: SpecSource,
    out: AnyPath | None = None,
    *,
    workers: int | None = None,
    device: str = "cpu",
    cache: AnyPath | None = None,
    progress: Progress | None = None,
    exposed: AnyPath | None = None,
) -> Report:
    """Audit a finished model, as `fedaudit model` does.

    Args:
        weights: A file of weights, a file of XGBoost or LightGBM, or `file.py:function`. Or else a
            fitted estimator, a trained network, its weights, or a function that returns one.
        spec: A spec's file, or its tables as a dict. Its training records are the members, and
            its test records are not.
        out, workers, device, cache, progress, exposed: As in `run`.

    Returns:
        The report, in which whoever holds the model is the outsider.
    """
    check_destinations([*file_of(weights), *files_of(spec)], report=out, exposed=exposed)
    store = _cache_beside(out, cache)
    with Runner(store, workers, device, progress=progress) as runner:
        plan = plan_finished_model(weights, spec, store.data_folder)
        report = _written(Report.of(run_audit(plan, runner, local_devices(device)[0])), out)
        if exposed:
            _, game = plan.game_for("--exposed", "membership", MembershipGame)
            write_exposed(Path(exposed), game, plan.spec, runner, store.data_folder)
    return report


def _cache_beside(out: AnyPath | None, cache: AnyPath | None) -> Cache:
    """Return the cache, which must not lie in the report's folder."""
    store = Cache(None if cache is None else Path(cache))
    if out is not None:
        store.require_outside(Path(out))
    return store


def _written(report: Report, out: AnyPath | None) -> Report:
    if out is not None:
        report.write(Path(out))
    return report
