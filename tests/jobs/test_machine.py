"""Containers' limits, and devices."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from fedaudit.jobs import machine, pool
from fedaudit.jobs.job import Effort
from fedaudit.jobs.machine import local_devices
from fedaudit.jobs.runner import Runner
from fedaudit.support.errors import InputError
from fedaudit.support.memory import usable_memory
from tests.jobs.jobs import Where

GIB = 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine of 100 GiB, with these files under /sys/fs/cgroup."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))

    def make(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "files", "memory"),
    [
        ("", {}, 100),
        ("0::/", {"memory.max": "max"}, 100),
        ("0::/", {"memory.max": 4 * GIB}, 4),
        (
            "0::/pod/app",
            {
                "pod/memory.max": 9 * GIB,
                "pod/app/memory.max": 8 * GIB,
                "pod/app/memory.stat": f"anon {GIB}\nfile {6 * GIB}",
            },
            7,
        ),
        (
            "4:memory:/docker/f00\n2:cpu,cpuacct:/docker/f00",
            {
                "memory/memory.limit_in_bytes": 6 * GIB,
                "memory/memory.stat": f"total_rss {GIB}",
            },
            5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 100),
    ],
)
def test_the_tightest_limit_counts(host, membership, files, memory):
    root = host(membership, files)
    assert usable_memory(root) == memory * GIB


@pytest.mark.parametrize(("room", "expected"), [(100, 8), (3.5, 3), (0.2, 1)])
def test_no_more_workers_start_than_fit_in_memory(recipe, monkeypatch, room, expected):
    crowded = replace(recipe, client_sizes=(1,) * 20_000)
    each = machine.worker_bytes([Effort(crowded)])
    monkeypatch.setattr(machine, "cpu_count", lambda: 8)
    monkeypatch.setattr(machine, "usable_memory", lambda: int(room * each))
    assert machine.default_workers([Effort(recipe), Effort(crowded)], ["cpu"]) == expected


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cpu", ["cpu"]),
        ("cuda", ["cuda:0", "cuda:1", "cuda:2"]),
        ("cuda:2,cuda:0", ["cuda:2", "cuda:0"]),
    ],
)
def test_a_device_names_gpus(monkeypatch, device, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert local_devices(device) == expected


@pytest.mark.parametrize(
    ("device", "gpus", "message"),
    [
        ("cuda", 0, "cannot be used.*--device cpu"),
        ("cuda:0,2", 2, "no GPU 2"),
        ("gpu", 1, "not a device"),
        ("cuda:", 1, "not a device"),
    ],
)
def test_an_absent_device_is_refused_before_anything_runs(
    cache, monkeypatch, device, gpus, message
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(InputError, match=message):
        Runner(cache, device=device)


@pytest.mark.parametrize(("workers", "expected"), [(None, "01"), (3, "010")])
def test_workers_are_spread_over_the_gpus(recipe, cache, monkeypatch, workers, expected):
    devices = []

    class Recorded:
        def __init__(self, module):
            pass

        def call(self, function, content, shared, store, device):
            devices.append(device)
            call = Future()
            call.set_result(None)
            return call

        def kill(self):
            pass

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(pool, "WorkerProcess", Recorded)
    with Runner(cache, workers, "cuda") as runner:
        runner.run(Where(recipe, number) for number in range(len(expected)))
    assert devices == [f"cuda:{index}" for index in expected]
