"""A Ray cluster of two nodes on loopback, with a core each."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from fedaudit.jobs import cluster
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.support.errors import InputError, RunError
from tests.jobs.jobs import (
    Fail,
    Gated,
    Train,
    Where,
    assert_same,
    audit_of,
    recipe_in,
    wait_for,
    workers_of,
)

pytest.importorskip("ray")

HEAD, SECOND = "127.0.0.2", "127.0.0.3"

UV = Path(sys.executable).with_name("uv")
# Says what Ray gave its worker, with a model that only this script has.
UNDER_UV = """
import sys
from dataclasses import dataclass, replace
from pathlib import Path
import numpy as np, ray, torch
from fedaudit.jobs import cluster
from fedaudit.jobs.cache import Cache
from fedaudit.jobs.runner import Runner
from fedaudit.models.factory import ModelFactory
from fedaudit.models.settings import ModelSettings
from tests.jobs import jobs

@dataclass(frozen=True, eq=False)
class Look(jobs.Small):
    def run(self, inputs, device):
        given = ray.get_runtime_context().runtime_env, sys.path, self.recipe.model.build(0)
        return {"given": np.array(str(given))}

cluster.CONNECT_SECONDS = 120
folder = Path(sys.argv[2])
own = ModelSettings(name=lambda *_: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3)))
model = ModelFactory.create(own, folder, (1, 8, 8), 3)
job = Look(replace(jobs.recipe_in(folder / "data"), model=model))
with Runner(Cache(folder / "cache"), ray=sys.argv[1]) as runner:
    print(runner.run([job])[job]["given"])
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("address", ["local", "", "head", "http://head:8265", "head:99999", "[:1"])
def test_what_is_not_a_clusters_address_is_refused(cache, address):
    with pytest.raises(InputError, match="not the address of a Ray cluster"):
        Runner(cache, ray=address)


def test_a_closed_port_is_refused_without_starting_ray(cache, monkeypatch):
    monkeypatch.setattr(cluster, "WorkerProcess", None)
    runner = Runner(cache, ray=f"127.0.0.1:{free_port()}")
    with pytest.raises(InputError, match="no Ray cluster answers"), runner:
        pass


def test_ray_chooses_the_gpus(cache):
    with pytest.raises(InputError, match="Use cpu or cuda"):
        Runner(cache, device="cuda:1", ray="auto")


class Nodes:
    def __init__(self, home):
        self._home, self._processes = home, {}
        self.address = f"{HEAD}:{free_port()}"
        self.client_address = f"ray://{HEAD}:{free_port()}"
        # Ray asks cloud metadata addresses for its provider, unless it finds one named here.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")

    def start(self):
        ports = [address.rpartition(":")[2] for address in (self.address, self.client_address)]
        head = ["--head", "--include-dashboard=false", f"--port={ports[0]}"]
        # gRPC's fork handlers now and then kill the process that Ray starts for a ray:// client.
        no_handlers = {"GRPC_ENABLE_FORK_SUPPORT": "0"}
        self._start(HEAD, [*head, f"--ray-client-server-port={ports[1]}"], no_handlers)
        self._start(
            SECOND, [f"--address={self.address}"], {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        )

    def end(self, *nodes):
        for node in nodes or list(self._processes):
            process = self._processes.pop(node)
            with suppress(psutil.Error):
                for member in [process, *process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        member.kill()
            process.wait()

    def _start(self, node, options, variables):
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1"]
        command += [f"--node-ip-address={node}", "--object-store-memory=100000000", *options]
        variables |= {"HOME": self._home, "RAY_TMPDIR": self._home, "TEST_NODE": node}
        variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"}
        log = Path(self._home, f"{node}.log")
        with log.open("wb") as file:
            process = self._processes[node] = psutil.Popen(
                command, env=os.environ | variables, stdout=file, stderr=subprocess.STDOUT
            )
        wait_for(lambda: "block forever" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()


@pytest.fixture(scope="module")
def nodes():
    # A short path, since Ray puts sockets in it.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(cluster, "CONNECT_SECONDS", 120)
        patch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "5")
        nodes = Nodes(home)
        try:
            nodes.start()
            yield nodes
        finally:
            nodes.end()


def alone(job, folder):
    with Runner(Cache(folder / "alone"), workers=1) as runner:
        return runner.run([job])[job]


def signed_in(folder):
    """The process of each `Gated` job that has started, by its node."""
    parts = (path.stem.split(".", 1) for path in folder.glob("*.pid"))
    return {node: int(process) for process, node in parts}


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
class TestOnACluster:
    """The last test takes the cluster apart."""

    def test_two_nodes_with_no_shared_disk_give_the_same_figures(self, nodes, cache, tmp_path):
        recipe = recipe_in(tmp_path / "own", "own")
        expected = alone(audit_of(recipe), tmp_path)
        (tmp_path / "own" / "model.py").unlink()
        (tmp_path / "meeting").mkdir()
        pair = [Where(recipe, number, str(tmp_path / "meeting"), company=2) for number in range(2)]
        with Runner(cache, ray=nodes.address) as runner:
            met = runner.run(pair).values()
            shutil.rmtree(tmp_path / "own")  # From here on, only Ray has the data.
            assert_same(runner.run([audit_of(recipe)])[audit_of(recipe)], expected)
            with pytest.raises(InputError, match="it is wrong"):
                runner.run([Fail(recipe, "input")])
        assert {str(output["node"]) for output in met} == {HEAD, SECOND}
        assert not any(output["reads_files"] for output in met)

    def test_a_client_outside_the_cluster_gets_the_same_figures(
        self, nodes, recipe, cache, tmp_path
    ):
        audit = audit_of(recipe)
        with Runner(cache, workers=1, ray=nodes.client_address) as runner:
            assert_same(runner.run([audit])[audit], alone(audit, tmp_path))

    @pytest.mark.skipif(not UV.exists(), reason="needs uv")
    def test_the_working_folder_is_neither_sent_nor_named(self, nodes, tmp_path):
        (work := tmp_path / "ward-seven").mkdir()
        (work / "script.py").write_text(UNDER_UV)
        uv = [UV, "run", "--offline", "--no-project", "--no-cache", sys.executable]
        ended = subprocess.run(
            [*uv, work / "script.py", nodes.address, tmp_path],
            cwd=work,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert "Linear(in_features=64" in ended.stdout, ended.stderr
        assert "working_dir" not in ended.stdout
        assert "ward-seven" not in ended.stdout

    def test_a_cluster_without_a_gpu_is_refused(self, nodes, cache):
        with (
            pytest.raises(InputError, match="has no GPU"),
            Runner(cache, None, "cuda", nodes.address),
        ):
            pass

    def test_a_node_with_other_code_is_refused(self, nodes, recipe, cache, monkeypatch):
        monkeypatch.setattr(cluster, "code_digest", lambda: "of another version")
        with Runner(cache, ray=nodes.address) as runner, pytest.raises(InputError, match="version"):
            runner.run([Train(recipe, 0)])

    def test_ctrl_c_ends_the_tasks(self, nodes, recipe, cache, tmp_path):
        def interrupt():
            wait_for(lambda: signed_in(tmp_path))
            os.kill(os.getpid(), signal.SIGINT)

        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt, daemon=True).start()
        with Runner(cache, ray=nodes.address) as runner, pytest.raises(KeyboardInterrupt):
            runner.run([Gated(recipe, (), str(tmp_path))])
        signal.signal(signal.SIGINT, before)
        [worker] = signed_in(tmp_path).values()
        assert wait_for(lambda: not psutil.pid_exists(worker), seconds=60)

    def test_the_jobs_of_a_lost_worker_and_a_lost_node_are_retried(
        self, nodes, recipe, cache, tmp_path
    ):
        jobs = [Gated(recipe, (Train(recipe, seed),), str(tmp_path)) for seed in range(2)]
        with ThreadPoolExecutor(1) as thread, Runner(cache, ray=nodes.address) as runner:
            run = thread.submit(runner.run, jobs)
            wait_for(lambda: len(signed_in(tmp_path)) == 2 or run.done())
            os.kill(signed_in(tmp_path)[HEAD], signal.SIGKILL)
            nodes.end(SECOND)
            (tmp_path / "open").touch()
            for job, output in run.result(timeout=120).items():
                assert_same(output, alone(job, tmp_path))
            nodes.end(HEAD)
            with pytest.raises(RunError, match="Ray cluster"):
                runner.run([Train(recipe, 9)])


@pytest.mark.integration
def test_a_port_that_stays_silent_is_given_up_on(cache, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 3)
    before = workers_of(os.getpid())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        runner = Runner(cache, ray=f"127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(InputError, match="did not connect"), runner:
            pass
    assert workers_of(os.getpid()) == before
