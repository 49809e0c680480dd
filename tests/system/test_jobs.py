"""Jobs on a real cluster of two nodes."""

import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from local_cluster import local_cluster
from support import ON_RAY, ROOT, command, events, metrics, results, run, summary, tiny_file, wait_until

from fedsim.config.files import read_tree

pytestmark = pytest.mark.xdist_group("jobs")
METHOD = """
from fedsim.algorithms.fedcd.algorithm import FedCD
from shipped_helpers.losses import smoothed

class Smoothed(FedCD):
    def loss(self, model, batch, extras):
        return smoothed(model(batch.images), batch.labels)

class LosingNode(Smoothed):
    def client(self, client, received):
        import psutil, ray

        # The driver also tries this hook before Ray has started.
        nodes = ray.nodes() if ray.is_initialized() and client.round.number == 2 else []
        here = [node for node in nodes if node["NodeID"] == ray.get_runtime_context().get_node_id()]
        if here and "node:__internal_head__" not in here[0]["Resources"]:
            next(parent for parent in psutil.Process().parents() if parent.name() == "raylet").kill()
            psutil.Process().kill()
        return super().client(client, received)
"""
LOSSES = """
from torch.nn.functional import cross_entropy

def smoothed(logits, labels):
    return cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)
"""
EXAMPLE = ROOT / "examples/new_parts"
PARTS = f"defence={EXAMPLE}/long_updates.py:LongUpdates", f"compression={EXAMPLE}/eight_bits.py:EightBits"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("home"), "--gpus=1") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    """A file with plug-ins, one with a helper package of its own, and the local run's results."""
    folder = tmp_path_factory.mktemp("experiment")
    (folder / "shipped_helpers").mkdir()
    (folder / "shipped_helpers/__init__.py").touch()
    (folder / "shipped_helpers/losses.py").write_text(LOSSES)
    (folder / "method.py").write_text(METHOD)
    method = f"algorithm.name={folder}/method.py:Smoothed"
    local = results(run(folder / "local", method, *PARTS).folder)
    return SimpleNamespace(file=tiny_file(folder, method, *PARTS, ON_RAY), results=local)


def submit(cluster, *arguments, **environment):
    return command("submit", *arguments, "--address", cluster.url, env=cluster.env | environment)


def ray_job(cluster, *arguments):
    return subprocess.run(["ray", "job", *arguments], env=cluster.env, capture_output=True, text=True, timeout=300)


def test_a_submitted_plugin_gives_the_local_bits_and_a_second_job_goes_on(cluster, experiment, tmp_path):
    out = tmp_path / "a run; $(false)"
    first = submit(cluster, experiment.file, "rounds=2", "engine.trainers=2", "--out", out)
    assert first.returncode == 0, first.stdout + first.stderr
    assert "round 2/2" in first.stdout and events(out).Scalars("pool/nodes")[0].value == 2
    assert str(Path(experiment.file).parent) not in (out / "config.yaml").read_text()  # it ran the shipped copy
    shipped = Path(read_tree(out / "config.yaml")["algorithm"]["name"])
    assert len(list(shipped.parents[4].glob("*/working_dir_files/*/plug-in-1/method.py"))) == 2  # one for each node

    second = submit(cluster, experiment.file, "engine.trainers=1", "--out", out)
    assert second.returncode == 0, second.stdout + second.stderr
    assert "round 3/3" in second.stdout and "round 2/3" not in second.stdout
    assert results(out) == experiment.results


def test_engine_address_joins_the_cluster(cluster, experiment, tmp_path):
    ran = command("run", experiment.file, f"engine.address={cluster.head}", "--out", tmp_path, env=cluster.env)
    assert ran.returncode == 0, ran.stderr
    assert results(tmp_path) == experiment.results
    assert events(tmp_path).Scalars("pool/nodes")[0].value == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs are only logical")
def test_a_submitted_sweep_on_two_gpus_outlives_a_node_and_gives_the_local_bits(cluster, experiment, tmp_path):
    """Each cell takes a whole GPU, so one must then wait for the other. The tests below this have only the head."""
    method = Path(experiment.file).with_name("method.py")
    (tmp_path / "paper.csv").write_text("measure,value\nbest_accuracy,0.5\n")
    grid = f"grid: {{algorithm: [{method}:LosingNode]}}\nseeds: [0, 1]"
    (tmp_path / "sweep.yaml").write_text(f"base: {experiment.file}\n{grid}\nreport: {{paper: paper.csv}}")
    on_gpus = "engine.device=auto", "engine.trainers=1", "engine.trainers_per_gpu=1"
    ran = submit(cluster, tmp_path / "sweep.yaml", *on_gpus, "--out", tmp_path / "out")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "Lost the trainer during" in ran.stdout
    assert results(tmp_path / "out/LosingNode,seed=0") == experiment.results
    other = run(tmp_path / "local", f"algorithm.name={method}:Smoothed", *PARTS, "seed=1").folder
    assert results(tmp_path / "out/LosingNode,seed=1") == results(other)


def test_no_wait_prints_a_command_that_stops_the_job(cluster, tmp_path):
    out = tmp_path / "run"
    submitted = submit(cluster, tiny_file(tmp_path, "rounds=1000000"), "--out", out, "--no-wait")
    assert submitted.returncode == 0 and "ray job logs --follow" in submitted.stdout
    wait_until(lambda: (out / "summary.json").exists() and summary(out)["rounds"])
    assert ray_job(cluster, *submitted.stdout.partition("Stop it:")[2].split()[2:]).returncode == 0
    wait_until(lambda: summary(out)["status"] == "interrupted")
    assert len(metrics(out)) == summary(out)["rounds"]


def test_a_plain_ray_job_refuses_a_folder_that_would_vanish(cluster, tmp_path):
    tiny_file(tmp_path)
    job = ["fedsim", "run", "tiny.yaml", "--out", "runs/here"]
    ran = ray_job(cluster, "submit", "--address", cluster.url, "--working-dir", str(tmp_path), "--", *job)
    assert ran.returncode != 0 and "would vanish with the job" in ran.stdout


def test_data_that_the_head_cannot_see_is_the_jobs_status_2(cluster, tmp_path):
    ran = submit(cluster, tiny_file(tmp_path), "data.source=/not/on/the/head", "--out", tmp_path / "run")
    assert ran.returncode == 2 and "/not/on/the/head does not exist" in ran.stdout and "cluster's head" in ran.stdout


def test_a_missing_token_is_named(cluster, tmp_path):
    without = {name: value for name, value in cluster.env.items() if name != "RAY_AUTH_TOKEN"}
    for arguments in (["submit", "--address", cluster.url], ["run", f"engine.address={cluster.head}"]):
        ran = command(arguments[0], tiny_file(tmp_path, ON_RAY), *arguments[1:], "--out", tmp_path / "run", env=without)
        assert ran.returncode == 2 and "RAY_AUTH_TOKEN" in ran.stderr and "Traceback" not in ran.stderr


def test_an_unreachable_address_and_a_relative_folder_are_named(tmp_path, monkeypatch):
    from fedsim import BadInput
    from fedsim.cli.submitting import submit

    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(BadInput, match=f"no Ray job server answers at http://{address}"):
            submit([], address, "/runs/a", wait=True)
        with pytest.raises(BadInput, match="vanish with the job"):
            submit([], address, "runs/a", wait=True)
        with pytest.raises(BadInput, match=f"nothing answers at {address}"):
            run(tmp_path / "run", ON_RAY, f"engine.address={address}")
    assert not (tmp_path / "run").exists()


def test_auto_is_refused_unless_it_finds_one_ray_that_answers(tmp_path, monkeypatch):
    from fedsim import BadInput

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        for running, message in ([], "no Ray"), ([address] * 2, "several Rays"), ([address], f"answers at {address}"):
            monkeypatch.setattr("ray._private.services.find_gcs_addresses", running.copy)
            with pytest.raises(BadInput, match=message):
                run(tmp_path / "run", ON_RAY, "engine.address=auto")
