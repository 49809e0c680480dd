"""The command, on its own private Ray, stopped from outside."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    FEDSIM,
    ON_RAY,
    alive,
    command,
    events,
    kill_family,
    plugin,
    results,
    run,
    summary,
    tiny_file,
    wait_until,
)

from fedsim.engine.runtime.ray.session import private_ray

pytestmark = pytest.mark.ray

SETTINGS = f"algorithm.name={plugin('methods.py:Remembering')}", "rounds=12"


def start(*arguments):
    return subprocess.Popen([*FEDSIM, *map(str, arguments)], stderr=subprocess.PIPE, text=True)


def read_to_round(process, round):
    for line in process.stderr:
        if line.startswith("round") and int(line.split()[1].partition("/")[0]) >= round:
            return
    raise AssertionError(f"it ended before round {round}")


def test_a_driver_killed_with_all_its_children_resumes_to_the_same_bits(tmp_path, monkeypatch):
    rng, out = random.Random(0), tmp_path / "run"
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    arguments = ["run", tiny_file(tmp_path, *SETTINGS, ON_RAY), "--out", str(out), "--resume", "engine.trainers=1"]

    in_checkpoint = [sys.executable, str(Path(__file__).with_name("stop_at_write.py")), str(rng.randint(20, 50))]
    with subprocess.Popen([*in_checkpoint, *arguments]) as process:
        wait_until(lambda: process.poll() is not None or psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        kill_family(process.pid)
    assert process.returncode == -signal.SIGKILL

    with start(*arguments) as process:
        read_to_round(process, rng.randint(5, 7))
        kill_family(process.pid)
    assert summary(out)["status"] == "running"

    assert command("resume", out, "engine.trainers=2").returncode == 0
    assert results(out) == results(run(tmp_path / "undisturbed", *SETTINGS).folder)
    assert [event.step for event in events(out).Scalars("accuracy/global")] == list(range(1, 13))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_leaves_no_process_and_prints_the_resume_command(stop, tmp_path):
    out, sparse = tmp_path / "my run", "engine.checkpoint_every=1000"
    with start(
        "run", tiny_file(tmp_path, ON_RAY, sparse, "rounds=100000", "engine.trainers=1"), "--out", out
    ) as process:
        try:
            read_to_round(process, 3)
            family = psutil.Process(process.pid).children(recursive=True)
            if stop == signal.SIGINT:
                with pytest.raises(ValueError, match="another process is running it"):
                    run(out, resume=True)
            process.send_signal(stop)
            last_words = process.communicate(timeout=60)[1]
        finally:
            kill_family(process.pid)
    assert process.returncode == 130
    assert last_words.endswith(f"Interrupted.\nTo go on from the last checkpoint: fedsim resume '{out}'\n")
    assert len(family) > 3 and not alive(family)
    facts = summary(out)
    assert facts["status"] == "interrupted" and facts["rounds"] >= 3
    longer = f"rounds={facts['rounds'] + 1}"
    assert results(run(out, longer, resume=True).folder) == results(run(tmp_path / "undisturbed", longer).folder)


def test_a_signal_while_ray_starts_leaves_no_process(tmp_path):
    with start("run", tiny_file(tmp_path, ON_RAY), "--out", tmp_path / "run") as process:
        try:
            driver = psutil.Process(process.pid)
            wait_until(lambda: any(child.name() == "raylet" for child in alive(driver.children())))
            family = driver.children(recursive=True)
            process.terminate()
            last_words = process.communicate(timeout=60)[1]
        finally:
            kill_family(process.pid)
    assert process.returncode == 130 and last_words == "Interrupted.\n"
    assert not alive(family) and not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_meets_a_finaliser_while_ray_starts_is_not_lost(stop, monkeypatch):
    class Finalised:
        def __del__(self):
            signal.raise_signal(stop)

    monkeypatch.setattr("ray.init", lambda **_: Finalised() and None)
    before = signal.signal(stop, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), private_ray(cpus=1, gpus=0):
            pass
        assert signal.getsignal(stop) is signal.default_int_handler
    finally:
        signal.signal(stop, before)


def test_bad_data_ends_the_ray_that_was_started_early_and_makes_no_folder(tmp_path):
    with start("run", tiny_file(tmp_path, ON_RAY), "data.source=nowhere", "--out", tmp_path / "run") as process:
        driver = psutil.Process(process.pid)
        wait_until(lambda: any(child.name() == "raylet" for child in alive(driver.children())))
        family = driver.children(recursive=True)
        (line,) = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 2 and "nowhere does not exist" in line
    assert not alive(family) and not (tmp_path / "run").exists()
