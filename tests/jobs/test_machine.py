"""Containers' limits, and devices."""

import os
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from fedaudit.jobs import pool, sizing
from fedaudit.jobs.devices import local_devices
from fedaudit.jobs.job import Effort
from fedaudit.jobs.machine import usable_cores, usable_memory
from fedaudit.jobs.runner import Runner
from fedaudit.support.errors import InputError
from tests.jobs.jobs import Where

GIB = 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine of 64 cores and 100 GiB, with these files under /sys/fs/cgroup."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))

    def make(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("", {}, 64, 100),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 100),
        ("0::/", {"cpu.max": "20000 100000", "memory.max": 4 * GIB}, 1, 4),
        (
            "0::/pod/app",
            {
                "pod/cpu.max": "300000 100000",
                "pod/app/cpu.max": "800000 100000",
                "pod/app/memory.max": 8 * GIB,
                "pod/app/memory.stat": f"anon {GIB}\nfile {6 * GIB}",
            },
            3,
            7,
        ),
        (
            "4:memory:/docker/f00\n2:cpu,cpuacct:/docker/f00",
            {
                "cpu/cpu.cfs_quota_us": 200000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 6 * GIB,
                "memory/memory.stat": f"total_rss {GIB}",
            },
            2,
            5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, 100),
    ],
)
def test_the_tightest_limit_counts(host, membership, files, cores, memory):
    root = host(membership, files)
    assert (usable_cores(root), usable_memory(root)) == (cores, memory * GIB)


@pytest.mark.parametrize(("room", "expected"), [(100, 8), (3.5, 3), (0.2, 1)])
def test_no_more_workers_start_than_fit_in_memory(recipe, monkeypatch, room, expected):
    crowded = replace(recipe, client_sizes=(1,) * 20_000)
    monkeypatch.setattr(sizing, "usable_cores", lambda: 8)
    monkeypatch.setattr(sizing, "usable_memory", lambda: int(room * sizing.bytes_for(crowded)))
    assert sizing.default_workers([Effort(recipe), Effort(crowded)], ["cpu"]) == expected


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
        def __init__(self, module, variables, inbox):
            self.inbox = inbox

        def send(self, order):
            devices.append(order.device)
            self.inbox.put(self, None)

        kill = join = lambda self: None

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(pool, "Child", Recorded)
    with Runner(cache, workers, "cuda") as runner:
        runner.run(Where(recipe, number) for number in range(len(expected)))
    assert devices == [f"cuda:{index}" for index in expected]
