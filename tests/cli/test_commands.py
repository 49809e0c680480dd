"""The command line, and `fedsim.run` inside a user's program."""

import gc
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from support import FEDSIM, ON_RAY, alive, command, results, run, summary, tiny_file
from typer.testing import CliRunner

import fedsim
from fedsim.cli.main import app
from fedsim.config.files import parse
from fedsim.own_process import first_import_of_torch


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_help_and_version_import_nothing_heavy():
    for flag, expected in (("--help", "resume"), ("--version", f"fedsim {fedsim.__version__}")):
        ran = subprocess.run([sys.executable, "-X", "importtime", *FEDSIM[1:], flag], capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
        assert expected in ran.stdout and "typer" in imported
        assert not imported & {"torch", "ray", "numpy", "fedsim.config"}


def test_the_demo_imports_no_library_that_it_does_not_use(tmp_path):
    demo = "run", "rounds=1", "data={train_limit: 200, test_limit: 20}", "partition=iid", "distill.samples=16"
    command = [sys.executable, "-X", "importtime", *FEDSIM[1:], *demo, "engine.backend=inline", "--out", tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "torch.nn" in imported
    assert not imported & {"matplotlib", "opacus", "ray", "scipy", "sympy", "torch._dynamo", "torchvision"}


def test_run_reports_on_stdout_and_progresses_on_stderr(tmp_path):
    ran = command("run", tiny_file(tmp_path), "rounds=2", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert [line.split("  ")[0] for line in ran.stderr.splitlines()] == ["round 1/2", "round 2/2"]
    assert f"accuracy {summary(folder)['final_accuracy']:.2%}" in ran.stdout
    assert ran.stdout.endswith(f"tensorboard --logdir runs/{folder.name}/tensorboard\n")


def test_a_terminal_gets_a_bar_with_accuracy_and_time_left(tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    arguments = [*FEDSIM, "run", tiny_file(tmp_path), "--out", tmp_path / "run"]
    subprocess.run(arguments, stderr=terminal, env=environment, check=True, timeout=300)
    shown = os.read(screen, 1 << 16).decode()
    assert all(part in shown for part in ("━", "3/3", "accuracy", "left"))


def test_dry_run_prints_the_demos_resolved_settings(tmp_path):
    ran = invoke("run", "engine.device=cpu", "--dry-run", "--out", tmp_path / "run")
    settings = parse(ran.stdout, "stdout")
    assert (settings["algorithm"]["name"], settings["clients"]["count"], settings["engine"]["block"]) == (
        "fedcd",
        100,
        1,
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "missing.yaml"],
        ["run", "rounds=-1"],
        ["run", "--resume"],
        ["run", "--out", "/dev/null/run"],
        ["resume", "nowhere"],
        ["list", "modles"],
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = invoke(*arguments)
    assert ran.exit_code == 2 and ran.stderr.startswith("Error: ") and len(ran.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_a_failure_is_status_1(tmp_path):
    ran = invoke("run", tiny_file(tmp_path), "local.lr=1e30", "--out", tmp_path / "run")
    assert ran.exit_code == 1 and "diverged" in ran.stderr


def test_list_shows_choices_with_their_options():
    everything = invoke("list").stdout
    assert all(part in everything for part in ("mmd_weight=0.1", "fedfusion", "resnet18", "cifar100", "local.lr=0.01"))
    partitions = invoke("list", "Partition").stdout
    assert "alpha=0.5" in partitions and "fedcd" not in partitions


def test_the_collector_rests_only_while_torch_is_first_imported(monkeypatch):
    before = gc.get_freeze_count()
    with first_import_of_torch():  # as in a user's program, which has torch by now
        assert gc.isenabled()
    assert gc.get_freeze_count() <= before
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(KeyboardInterrupt), first_import_of_torch():
        assert not gc.isenabled()
        raise KeyboardInterrupt
    assert gc.isenabled() and gc.get_freeze_count() > before


@pytest.mark.ray
def test_run_works_twice_in_a_row_and_leaves_the_program_as_it_was(tmp_path):
    def surroundings():
        children = set(alive(psutil.Process().children(recursive=True)))
        generator = torch.get_rng_state().tolist()
        return dict(os.environ), signal.getsignal(signal.SIGTERM), torch.get_num_threads(), generator, children

    import ray  # noqa: F401  (sets variables of its own)

    before = surroundings()
    first, second = (run(tmp_path / name, ON_RAY, "engine.trainers=1", "engine.threads=2") for name in "ab")
    inline = run(tmp_path / "inline", "engine.threads=2")
    assert results(first.folder) == results(second.folder) == results(inline.folder)
    assert surroundings() == before
