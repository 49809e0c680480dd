"""Runs, sweeps and reports at `gs://` addresses, in an emulator of Google Cloud Storage on loopback."""

import json

import pytest
from gcp_storage_emulator.server import create_server
from support import LINEAR, free_port, invoke, results, run, sweep_file

import fedsim
from fedsim.records.remote import lease
from fedsim.records.remote.folders import working_folder
from fedsim.records.remote.store import Store

PERSONAL = "algorithm=ditto", LINEAR


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    # With this variable set, Google's client asks no metadata address for credentials.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="results"):
        yield f"?endpoint_override=127.0.0.1:{port}&scheme=http"


@pytest.fixture
def address(endpoint):
    return f"gs://anonymous@results/runs/a run{endpoint}"


def test_a_run_goes_on_from_another_machine(address, tmp_path, monkeypatch):
    assert run(address, *PERSONAL, "rounds=2").uri == address
    monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path / "another machine"))
    resumed = invoke("resume", address, "rounds=5")
    assert "round 3/5" in resumed.stderr and "round 2/5" not in resumed.stderr
    local, copy = run(tmp_path / "local", *PERSONAL, "rounds=5").folder, tmp_path / "copy"
    Store(address).download(Store(address).files(), copy)
    assert results(copy) == results(local)
    assert sorted(file.name for file in copy.rglob("*.pt")) == sorted(file.name for file in local.rglob("*.pt"))


def test_a_sweep_and_its_report(address, tmp_path):
    file = sweep_file(tmp_path, {"algorithm": ["fedavg", "fedprox"]}, seeds=[0])
    assert invoke("sweep", file, LINEAR, "--out", address).exit_code == 0
    local = fedsim.sweep(file, [LINEAR], out=tmp_path / "local")
    assert [row["mean"] for row in fedsim.report(address).results] == [row["mean"] for row in local.results]


def test_a_second_writer_is_refused(address, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.5)
    with working_folder(address):
        monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path / "another machine"))
        with pytest.raises(fedsim.BadInput, match="another process is running it"):
            run(address, LINEAR)


@pytest.mark.parametrize(
    "key", [None, '{"private_key": "hunter2', {"type": "service_account", "private_key": "hunter2"}]
)
def test_faulty_credentials_are_named_and_not_shown(key, endpoint, tmp_path):
    if key:
        (tmp_path / "key.json").write_text(key if isinstance(key, str) else json.dumps(key))
    ran = invoke("run", "engine.backend=inline", "--out", f"gs://results/a{endpoint}")
    assert ran.exit_code == 2 and "cannot be reached" in ran.stderr and "credentials" in ran.stderr
    assert "hunter2" not in ran.output


def test_an_option_that_only_s3_has_is_refused(address):
    with pytest.raises(fedsim.BadInput, match=r"no options but endpoint_override, scheme\."):
        run(f"{address}&region=eu")
