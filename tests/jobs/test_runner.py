"""What runs, and what comes from the cache."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedaudit.defenses.l2 import L2
from fedaudit.jobs.runner import Runner
from fedaudit.jobs.schedule import JobQueue, ProgressEstimator
from fedaudit.models.factory import ModelFactory
from fedaudit.support.errors import InputError, RunError
from tests.jobs.jobs import Fail, Join, Tally, Train, Where, assert_same, audit_of, recipe_in


def run(cache, *jobs):
    tally = Tally()
    with Runner(cache, workers=1, progress=tally) as runner:
        return runner.run(jobs), tally.begun[0]


def test_a_job_is_given_its_needs_in_order_and_equal_jobs_run_once(recipe, cache):
    first, second = Train(recipe, 1), Train(recipe, 2)
    joined = Join(recipe, (second, first, Train(recipe, 2)))
    outputs, (ran, _) = run(cache, joined, first, Train(recipe, 1))
    assert ran == 3
    direct = [job.run((), "cpu")["weights"] for job in (second, first, second)]
    np.testing.assert_array_equal(outputs[joined]["weights"], direct)
    assert list(outputs) == [joined, first]
    assert second not in outputs


def test_more_work_costs_only_the_difference(recipe, cache):
    run(cache, audit_of(recipe))
    assert run(cache, audit_of(recipe))[1] == (0, 1)
    larger = Join(recipe, tuple(Train(recipe, seed) for seed in range(6)))
    assert run(cache, larger)[1] == (3, 4)


def test_a_cached_jobs_needs_are_not_run(recipe, cache):
    audit = audit_of(recipe)
    run(cache, audit)
    for part in audit.parts:
        (cache.jobs_folder / f"{part.key}.npz").unlink()
    assert run(cache, audit)[1] == (0, 1)


def test_nothing_stale_is_reused(tmp_path, cache):
    recipe = recipe_in(tmp_path, "own")
    source = tmp_path / "model.py"
    source.write_text(source.read_text().replace("0.3", "0.4"))
    model = ModelFactory.create(recipe.model.settings, tmp_path, (1, 8, 8), 3)
    changed = [
        replace(recipe, model=model),
        replace(recipe, dataset=recipe_in(tmp_path / "other", records=121).dataset),
        replace(recipe, federation=recipe.federation.model_copy(update={"learning_rate": 0.5})),
        replace(recipe, defenses=(L2(weight_decay=0.1),)),
    ]
    run(cache, Where(recipe, 0))
    assert run(cache, Where(recipe_in(tmp_path / "moved", "own"), 0))[1] == (0, 1)
    assert run(cache, *(Where(other, 0) for other in changed))[1] == (4, 0)


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped"])
def test_a_damaged_result_is_made_again(recipe, cache, damage):
    job = Train(recipe, 0)
    expected = dict(run(cache, job)[0][job])
    path = cache.jobs_folder / f"{job.key}.npz"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes({"emptied": b"", "cut": content[:-30], "flipped": content}[damage])
    outputs, (ran, _) = run(cache, job)
    assert ran == 1
    assert_same(outputs[job], expected)


def test_a_cache_cleared_in_mid_run_is_explained(recipe, cache):
    job = Train(recipe, 0)
    outputs, _ = run(cache, job)
    cache.clear()
    with pytest.raises(RunError, match="deleted or damaged"):
        outputs[job]["weights"]


def test_a_job_in_this_process_has_one_thread_and_the_caller_keeps_its_own(
    recipe, cache, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    job = Where(recipe, 0)
    torch.set_num_threads(3)
    try:
        output = run(cache, job)[0][job]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert (output["threads"], output["process"]) == (1, os.getpid())
    assert (os.environ["OMP_NUM_THREADS"], os.environ.get("MKL_NUM_THREADS")) == ("5", None)


def test_a_failed_allocation_is_explained_and_progress_is_ended(recipe, cache):
    tally = Tally()
    with Runner(cache, 1, progress=tally) as runner, pytest.raises(RunError, match="out of memory"):
        runner.run([Fail(recipe, "allocation")])
    assert tally.ended == 1


def test_progress_ends_at_the_whole(recipe, cache):
    tally = Tally()
    with Runner(cache, 1, progress=tally) as runner:
        runner.run([audit_of(recipe)])
    assert len(tally.shares) == 5
    assert tally.shares[-1] == pytest.approx(1)


def test_the_longest_chain_of_work_starts_first(recipe):
    short, long, opener = (Train(recipe, seed) for seed in range(3))
    follower = Join(recipe, (opener,))
    costs = {short: 1, long: 5, opener: 1, follower: 9}
    queue = JobQueue(costs, dict.fromkeys(costs))
    assert [queue.take() for _ in range(3)] == [opener, long, short]
    assert not queue.has_ready
    queue.finish(opener)
    assert queue.take() == follower


def test_one_job_of_each_kind_goes_early_so_that_the_time_left_is_known(recipe):
    plain, private = ([Train(recipe, seed) for seed in range(at, at + 9)] for at in (0, 9))
    queries = [Join(recipe, (job,)) for job in private]
    groups = (plain, 2, 2), (private, 1, 5), (queries, 0.01, 3)  # Rough and true seconds.
    costs = {job: rough for jobs, rough, _ in groups for job in jobs}
    seconds = {job: true for jobs, _, true in groups for job in jobs}
    queue, estimator, spent = JobQueue(costs, seconds), ProgressEstimator(costs, seconds), 0
    for _ in range(3):
        queue.finish(job := queue.take())
        spent += seconds[job]
        share = estimator.share_after(job, seconds[job])
    assert spent / share == pytest.approx(sum(seconds.values()))


def test_the_share_done_learns_that_one_kind_of_job_is_dearer():
    kinds = {"a1": "plain", "a2": "plain", "b1": "private", "b2": "private"}
    estimator = ProgressEstimator(dict.fromkeys(kinds, 1.0), kinds)
    assert estimator.share_after("a1", 1) == pytest.approx(1 / 4)
    assert estimator.share_after("b1", 9) == pytest.approx(10 / 20)
    assert estimator.share_after("a2", 1) == pytest.approx(11 / 20)


@pytest.mark.parametrize("workers", [0, -1])
def test_too_few_workers_are_refused(cache, workers):
    with pytest.raises(InputError, match="--workers"):
        Runner(cache, workers)
