"""Small experiments, and ways to read what they wrote."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow.parquet as pq
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import fedsim
from fedsim.cli.main import app
from fedsim.config.files import to_yaml
from fedsim.config.loading import load_config
from fedsim.config.validation import validate
from fedsim.engine.planning.plan import make_plan
from fedsim.format1 import REMEMBERED_OFFSET
from fedsim.records.folder import RunFolder
from fedsim.training.context import Client, Round
from fedsim.training.tensors import CPU, from_bytes, unpack
from fedsim.training.workspace import Workspace

PLUGINS = Path(__file__).with_name("plugins")
ROOT = Path(__file__).parents[1]
FEDSIM = [sys.executable, "-m", "fedsim"]
TINY = {
    "rounds": 3,
    "data": {"source": "fashion-mnist-mini", "train_limit": 240, "test_limit": 200},
    "clients": {"count": 6, "per_round": 4},
    "partition": {"name": "dirichlet", "alpha": 0.5},
    "model": {"name": "mlp"},
    "local": {"batch_size": 16, "lr": 0.05, "momentum": 0.5},
    "distill": {"samples": 48, "batch_size": 16},
    "engine": {"backend": "inline", "device": "cpu", "dense": False},  # so that tests take the reference executor
}
ON_RAY = "engine.backend=ray"


def plugin(reference):
    return str(PLUGINS / reference)


LINEAR, NORMED, SLIM = (f"model.name={plugin(f'parts.py:{name}')}" for name in ("Linear", "Normed", "Slim"))


def tiny(*overrides):
    return validate(load_config(TINY, overrides))


def plan(*overrides):
    return make_plan(tiny(*overrides))


def run(out, *overrides, resume=False):
    return fedsim.run(TINY, overrides, out=out, resume=resume)


def tiny_file(folder, *overrides):
    file = folder / "tiny.yaml"
    file.write_text(to_yaml(load_config(TINY, overrides)))
    return str(file)


def command(*arguments, **options):
    return subprocess.run([*FEDSIM, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder):
    return pq.read_table(folder / "metrics.parquet").to_pylist()


def clients(folder):
    return pq.read_table(folder / "clients.parquet").to_pylist()


def weights(folder):
    return torch.load(folder / "model.pt", weights_only=True)


def events(folder):
    return EventAccumulator(str(folder / "tensorboard"), {"histograms": 0}, purge_orphaned_data=False).Reload()


def results(folder):
    """All that must repeat. As text, since NaN differs from itself."""
    timeless = [{name: value for name, value in row.items() if name != "seconds"} for row in metrics(folder)]
    figures = {name: value for name, value in summary(folder).items() if name.endswith(("accuracy", "round", "sha256"))}
    return {"summary": figures, "metrics": list(map(repr, timeless)), "clients": list(map(repr, clients(folder)))}


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while (asked := time.monotonic()) and not (value := condition()):
        assert asked < deadline, "gave up waiting"
        time.sleep(min(0.05 + 5 * (time.monotonic() - asked), 0.5))  # asking must not take a core from what is awaited
    return value


# Above the ports of Ray's workers, and below those that the system deals out by itself, one of which any process may
# take before the test's server binds it. Each worker of pytest has ports of its own.
_first_port = 20_000 + 200 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 60)
_ports = itertools.cycle(range(_first_port, _first_port + 200))


def free_port():
    for port in itertools.islice(_ports, 200):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError(f"all of the 200 ports from {_first_port} are taken")


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill_family(pid):
    with suppress(psutil.NoSuchProcess):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not alive(family))


def sizes(*samples):
    """Clients that hold the first training images, so many each, and all take part."""
    partition = f"partition={{name: {plugin('parts.py:Sizes')}, sizes: {list(samples)}}}"
    return f"clients.count={len(samples)}", f"clients.per_round={len(samples)}", partition


def hooks(*overrides, round=1, settings=TINY):
    """What a test needs to call an algorithm's hooks by hand."""
    setup = make_plan(validate(load_config(settings, overrides)))
    workspace = Workspace(setup.settings, setup.data, CPU)
    now = Round(round, workspace)
    return SimpleNamespace(
        algorithm=setup.algorithm,
        state=unpack(setup.first_state),
        workspace=workspace,
        round=now,
        client=lambda id, private=None: Client(id, now.of(workspace.variants.of(id)), setup.rows[id], private or {}),
        batch=lambda rows: workspace.data.train.batch(np.array(rows)[:, None]),
    )


def private_state(folder, client):
    checkpoints = RunFolder(folder).checkpoints
    last = checkpoints.load()
    checkpoints.rewind(last)
    return from_bytes(checkpoints.clients.file(client, last.round).path.read_bytes())


def remembered(folder, client):
    return private_state(folder, REMEMBERED_OFFSET + client)


def flat(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors.values()])


def first_weights(*overrides):
    return unpack(plan(*overrides).first_state)["model"]


def last_state(folder):
    return unpack(RunFolder(folder).checkpoints.load().state)


def sweep_file(folder, grid, seeds=(0, 1), **more):
    (folder / "base.yaml").write_text(to_yaml(TINY))
    (folder / "sweep.yaml").write_text(to_yaml({"base": "base.yaml", "grid": grid, "seeds": list(seeds), **more}))
    return folder / "sweep.yaml"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
