import json
import shutil
import signal
import subprocess

import psutil
import pytest
from support import FEDSIM, ON_RAY, ROOT, alive, invoke, kill_family, plugin, results, run, summary, sweep_file

from fedsim.config.files import flatten
from fedsim.studies.grid import Sweep
from fedsim.studies.report.published import PaperRow

GRID = {"algorithm": ["fedavg", {"name": "fedprox", "mu": 1}], "partition.alpha": [0.1]}
NAMES = [f"{method},alpha=0.1,seed={seed}" for seed in (0, 1) for method in ("fedavg", "fedprox,mu=1")]


def report_of(folder):
    assert invoke("report", folder, "--out", folder / "report", "--baseline", "fedavg").exit_code == 0
    return {file.name: file.read_bytes() for file in (folder / "report").rglob("*.*")}


def test_a_dry_run_lists_the_cells_and_writes_nothing(tmp_path):
    ran = invoke("sweep", sweep_file(tmp_path, GRID), "--out", tmp_path / "out", "--dry-run")
    assert [line.split() for line in ran.stdout.splitlines()[:-1]] == [[name, "new"] for name in NAMES]
    assert not (tmp_path / "out").exists()


def test_a_section_is_one_value_and_overrides_merge_cells(tmp_path):
    file = sweep_file(tmp_path, {"data": [{"source": "cifar10", "proxy": "cifar100"}, {"source": "mnist"}]}, [3])
    found = [(cell.settings.data.source, cell.settings.data.proxy) for cell in Sweep.read(file, []).cells()]
    assert found == [("cifar10", "cifar100"), ("mnist", None)]
    (cell,) = Sweep.read(file, ["data.source=fashion-mnist", "data.proxy=mnist", "seeds=[5]"]).cells()
    assert (cell.name, len(cell.declared), cell.settings.data.train_limit) == (
        "fashion-mnist,proxy=mnist,seed=5",
        2,
        240,
    )


@pytest.mark.ray
def test_a_killed_sweep_on_ray_goes_on_to_the_report_of_single_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    file, out = sweep_file(tmp_path, GRID), tmp_path / "sweeps/killed"
    arguments = [*FEDSIM, "sweep", file, ON_RAY, "engine.trainers=1", "rounds=12", "--out", out]

    def stop_at(line_start, stop):
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            assert any(line.startswith(line_start) for line in process.stderr)
            family = psutil.Process(process.pid).children(recursive=True)
            stop(process)
            rest = process.stderr.read()
        assert not alive(family)
        return process.returncode, rest

    status, rest = stop_at(f"{NAMES[0]}  round 2/", lambda process: process.send_signal(signal.SIGINT))
    assert status == 130 and "run the same command again" in rest
    assert summary(out / NAMES[0])["status"] == "interrupted"
    stop_at(f"{NAMES[2]}  round 2/", lambda process: kill_family(process.pid))
    assert summary(out / NAMES[2])["status"] == "running"
    subprocess.run(arguments, check=True, timeout=300)

    for name, cell in zip(NAMES, Sweep.read(file, ["rounds=12"]).cells(), strict=True):
        overrides = [f"{key}={json.dumps(cell.settings.as_tree()[key])}" for key in ("seed", "algorithm", "partition")]
        assert results(out / name) == results(run(tmp_path / "single" / name, "rounds=12", *overrides).folder)
    assert report_of(out) == report_of(tmp_path / "single")


@pytest.mark.parametrize("trainers", [1, 2])
def test_cells_run_side_by_side_with_the_trainers_that_there_is_room_for(trainers, tmp_path, shared_ray):
    meeting = {"name": plugin("methods.py:Meeting"), "place": str(tmp_path / "place")}
    (tmp_path / "place").mkdir()
    file = sweep_file(tmp_path, {"algorithm": [meeting]})
    ran = invoke("sweep", file, ON_RAY, f"engine.trainers={trainers}", "--out", tmp_path / "out")
    assert ran.exit_code == 0, ran.stderr  # of three CPUs, two trainers leave one to the second cell


def test_a_cell_waits_while_others_hold_all_the_room(tmp_path, shared_ray):
    ran = invoke("sweep", sweep_file(tmp_path, GRID), ON_RAY, "engine.trainers=3", "--out", tmp_path / "out")
    order = [line.split()[0] for line in ran.stderr.splitlines() if " round " in line]
    assert order == [name for name in NAMES for _ in range(3)]


def test_a_rerun_skips_resumes_and_refuses(tmp_path):
    code = shutil.copy(plugin("parts.py"), tmp_path / "mine.py")
    file, out = sweep_file(tmp_path, {"model": ["mlp", "mine.py:Linear"]}, [0]), tmp_path / "out"
    invoke("sweep", file, "rounds=2", "--out", out)
    assert "round" not in invoke("sweep", file, "rounds=2", "--out", out).stderr
    longer = invoke("sweep", file, "--out", out).stderr
    assert "2 unfinished" in longer and longer.count("round 3/3") == 2 and "round 2/3" not in longer

    changed = invoke("sweep", file, "local.lr=0.2", "seeds=[1, 0]", "--out", out)
    assert changed.exit_code == 2 and "mlp,seed=0" in changed.stderr and "local.lr was 0.05" in changed.stderr
    assert not (out / "mlp,seed=1").exists()
    code.write_text(code.read_text() + "# edited\n")
    assert "mine.py:Linear changed" in invoke("sweep", file, "--out", out).stderr


def test_a_failing_cell_does_not_stop_the_others(tmp_path):
    ran = invoke("sweep", sweep_file(tmp_path, {"local.lr": [1e30, 0.1]}, [0]), "--out", tmp_path / "out")
    assert ran.exit_code == 1 and "diverged" in ran.stderr
    assert sorted(summary(folder)["status"] for folder in (tmp_path / "out").glob("lr*")) == ["diverged", "finished"]


def test_a_neighbouring_sweeps_runs_are_reused_only_if_they_are_the_same(tmp_path):
    invoke("sweep", sweep_file(tmp_path, GRID, seeds=[0]), "--out", tmp_path / "runs/first")
    second = sweep_file(tmp_path, {"partition.alpha": [0.1, 0.2]}, [0])
    ran = invoke("sweep", second, "--out", tmp_path / "runs/second").stderr
    assert "alpha=0.1,seed=0  taken over" in ran and "alpha=0.1,seed=0  round" not in ran
    assert "alpha=0.2,seed=0  round 1/3" in ran
    assert "taken over" not in invoke("sweep", second, "engine.threads=2", "--out", tmp_path / "runs/third").stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"grid": {"partition.alpha": [1, -1]}}, "In the cell alpha=-1,seed=0: partition.alpha: should be greater"),
        ({"grid": {"clients.count": [6, 9999]}}, "In the cell count=9999,seed=0: clients.count: 9,999 clients"),
        ({"grid": {"local.lr": 0.1}}, "grid.local.lr: should be a list"),
        ({"grid": {"local.rl": [0.1]}}, "local.rl: unknown key"),
        ({"grid": {key: list(range(1, 200)) for key in ("rounds", "local.steps")}}, "past the limit of 10,000"),
        ({"rounds": 3}, "rounds: unknown key. Move it into `base`."),
        ({"base": "nowhere.yaml"}, "nowhere.yaml: cannot be read"),
        ({"grid": {"algorithm": ["fedprox", "fedavg"], "algorithm.mu": [0.1]}}, "make `grid` a list of grids"),
        ({"report": {"paper": "base.yaml"}}, "needs a header line with 'measure' and 'value'"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_cell_runs(content, message, tmp_path):
    ran = invoke("sweep", sweep_file(tmp_path, **{"grid": GRID} | content), "--out", tmp_path / "out")
    assert ran.exit_code == 2 and message in ran.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", sorted(ROOT.glob("launch/paper/*.yaml")), ids=lambda file: file.stem)
def test_the_papers_sweeps_pass_a_dry_run_and_its_figures_find_their_cells(file, tmp_path):
    assert invoke("sweep", file, "--dry-run", "--out", tmp_path).exit_code == 0
    sweep = Sweep.read(file, [])
    declared = [flatten(cell.declared[0]) for cell in sweep.cells()]
    assert all(any(map(PaperRow.parse(row, "").matches, declared)) for row in sweep.paper_rows(sweep.cells()))
