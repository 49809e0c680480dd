"""Runs, sweeps and reports in a real S3 server."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from local_cluster import local_cluster
from s3_server import BUCKET, s3_server
from support import (
    LINEAR,
    ON_RAY,
    command,
    invoke,
    kill_family,
    results,
    run,
    sweep_file,
    tiny_file,
    wait_until,
    weights,
)

import fedsim
from fedsim.records.folder import RunFolder
from fedsim.records.remote import folders, lease, mirror, store
from fedsim.records.remote.folders import working_folder
from fedsim.records.remote.store import Store

pytestmark = pytest.mark.xdist_group("object store")
PERSONAL = "algorithm=ditto", LINEAR


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def address(server, tmp_path):
    return f"s3://{BUCKET}/{tmp_path.name}/a run"


@pytest.fixture
def another_machine(tmp_path_factory, monkeypatch):
    return lambda: monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path_factory.mktemp("cache")))


@contextmanager
def down(server):
    os.kill(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(server.pid, signal.SIGCONT)


def downloaded(address, folder):
    Store(address).download(Store(address).files(), folder)
    return folder


def test_a_run_goes_on_from_another_machine_and_leaves_no_credentials(server, address, another_machine, tmp_path):
    first = run(address, *PERSONAL, "rounds=2")
    assert first.uri == address and first.folder.is_dir()
    another_machine()
    with pytest.raises(fedsim.BadInput, match=f"^{address}: already holds a run"):
        run(address, *PERSONAL)
    resumed = invoke("resume", address, "rounds=5")
    assert f"Results are in {address}." in resumed.stdout
    local, copy = run(tmp_path / "local", *PERSONAL, "rounds=5").folder, downloaded(address, tmp_path / "copy")
    assert results(copy) == results(local)
    assert sorted(file.name for file in copy.rglob("*.pt")) == sorted(file.name for file in local.rglob("*.pt"))
    everything = resumed.output.encode() + b"".join(file.read_bytes() for file in copy.rglob("*") if file.is_file())
    assert server.key.encode() not in everything and server.secret.encode() not in everything
    assert fedsim.load_run(address).summary["rounds"] == 5
    assert all(map(torch.equal, fedsim.load_model(address).network.state_dict().values(), weights(local).values()))


def test_a_sweep_and_its_report(address, another_machine, tmp_path):
    file = sweep_file(tmp_path, {"algorithm": ["fedavg", "fedprox"]}, seeds=[0])
    assert invoke("sweep", file, LINEAR, "--out", address).exit_code == 0
    another_machine()
    assert "2 finished; 2 new" in invoke("sweep", file, LINEAR, "seeds=[0, 1]", "--out", address).stderr
    assert "4 finished" in invoke("status", address).stdout
    assert invoke("report", address, "--out", f"{address}/report").exit_code == 0
    local = fedsim.sweep(file, [LINEAR, "seeds=[0, 1]"], out=tmp_path / "local")
    stored = fedsim.report(address)
    assert [row["mean"] for row in stored.results] == [row["mean"] for row in local.results]
    assert b"fedprox" in (downloaded(f"{address}/report", tmp_path / "report") / "report.md").read_bytes()


def test_the_store_has_a_whole_checkpoint_after_every_request(address, tmp_path, monkeypatch):
    run(address, *PERSONAL, "rounds=2")
    copy, rounds, one_at_a_time = downloaded(address, tmp_path / "copy"), [], threading.Lock()

    def copied(request):
        def and_in_the_copy(self, name, *content):
            with one_at_a_time:
                request(self, name, *content)
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(*content) if content else (copy / name).unlink()
                rounds.append(RunFolder(copy).checkpoints.load().round)

        return and_in_the_copy

    monkeypatch.setattr(Store, "write", copied(Store.write))
    monkeypatch.setattr(Store, "delete", copied(Store.delete))
    monkeypatch.setattr(mirror, "REST_SECONDS", 0.02)  # so that the run prunes its checkpoints during uploads
    run(address, *PERSONAL, "rounds=20", resume=True)
    assert rounds == sorted(rounds) and rounds[0] == 2 and rounds[-1] == 20 and len(set(rounds)) > 2


def test_a_second_writer_is_refused_here_and_elsewhere(address, another_machine, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.5)
    with working_folder(address):
        for _ in range(2):
            with pytest.raises(fedsim.BadInput, match=f"^{address}: another process is running it"):
                run(address, LINEAR)
            another_machine()
    assert run(address, LINEAR).status == "finished"


def test_of_writers_that_come_at_once_at_most_one_gets_the_lease(address, monkeypatch):
    together, last = threading.Barrier(4), lease.Lease.last
    monkeypatch.setattr(lease.Lease, "last", lambda self: (last(self), together.wait())[0])
    with ThreadPoolExecutor(4) as threads:
        tries = [threads.submit(lease.Lease(Store(address)).acquire, name) for name in "abcd"]
    assert sum(isinstance(one.exception(), fedsim.BadInput) for one in tries) >= 3


def test_a_writer_that_has_been_replaced_uploads_nothing(address, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 1000)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    with pytest.raises(fedsim.RunFailed, match="has taken it over"), working_folder(address) as folder:
        lease.Lease(Store(address)).acquire("another")
        (folder / "summary.json").write_text("{}")
    assert "summary.json" not in Store(address).files()


def test_a_store_that_is_down_stops_no_round_and_loses_nothing(server, address, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(store, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(mirror, "REST_SECONDS", 0.1)
    with working_folder(address) as folder, down(server):
        run(folder, *PERSONAL)
        wait_until(lambda: "uploading fails, and will be tried again" in caplog.text)
    assert results(downloaded(address, tmp_path / "caught up")) == results(folder)

    monkeypatch.setattr(folders, "FINAL_PATIENCE_SECONDS", 0)
    with pytest.raises(fedsim.RunFailed, match="Resume on this machine"), working_folder(address) as folder:
        run(folder, *PERSONAL, "rounds=5", resume=True)
        monkeypatch.setattr(Store, "write", lambda *_: (_ for _ in ()).throw(OSError("down")))
    monkeypatch.undo()
    assert "round 5/5" not in invoke("resume", address).stderr
    assert results(downloaded(address, tmp_path / "later")) == results(
        run(tmp_path / "a", *PERSONAL, "rounds=5").folder
    )


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("s3://KEY:hunter2@results/a", "may have no credentials"),
        ("s3://KEY:hunter2/more@results/a", "may have no credentials"),
        ("s3://results/a?secret_key=hunter2", "may have no credentials"),
        ("az://KEY:hunter2@results/a", "only s3:// and gs://"),
        ("s3://results", "a bucket and a folder"),
        ("s3://results/other", "holds other files, such as notes.txt"),
    ],
)
def test_a_faulty_address_is_refused_without_showing_a_secret(out, cause, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = invoke("run", "engine.backend=inline", "--out", out)
    assert ran.exit_code == 2 and cause in ran.stderr and "hunter2" not in ran.output
    assert not list(tmp_path.iterdir())


def test_wrong_credentials_are_named_and_not_shown(address, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with pytest.raises(fedsim.BadInput, match=r"cannot be reached.*credentials") as refusal:
        run(address)
    assert "a-wrong-secret" not in str(refusal.value)


@pytest.mark.ray
def test_a_job_that_is_killed_with_its_cluster_and_folder_resumes_on_another(address, tmp_path):
    """One of the two trainers is on another node than the clients' states."""
    job = "submit", tiny_file(tmp_path, *PERSONAL, ON_RAY), "--out", address

    def stored_rounds():
        return [int(name[-13:-5]) for name in Store(address).files("checkpoint") if name.startswith("checkpoint/round")]

    with local_cluster(tmp_path, FEDSIM_CACHE=str(tmp_path / "first")) as first:
        endless = "rounds=100000", "engine.trainers=2", "--no-wait"
        assert command(*job, *endless, "--address", first.url, env=first.env).returncode == 0
        wait_until(lambda: max(stored_rounds(), default=0) > 2)
        kill_family(first.pid)
    shutil.rmtree(tmp_path / "first")
    reached = max(stored_rounds())
    rounds = f"rounds={reached + 3}"
    with local_cluster(tmp_path, "--nodes=1", FEDSIM_CACHE=str(tmp_path / "second")) as second:
        ran = command(*job, rounds, "--address", second.url, env=second.env)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert f"round {reached + 1}/" in ran.stdout and f"round {reached}/" not in ran.stdout
    assert results(downloaded(address, tmp_path / "copy")) == results(run(tmp_path / "a", *PERSONAL, rounds).folder)
