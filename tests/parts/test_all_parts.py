"""What every built-in part of the world promises: it works with its defaults, has one result, and suits a GPU."""

import pytest
from emulation import Cluster
from fake_cuda import fake_gpu
from support import run

from fedsim.config.registry import KIND_AT
from fedsim.testing import compare_runs
from fedsim.world.parts import SECTIONS

PARTS = sorted(
    {(key, KIND_AT[key].find(name)[0]) for key in SECTIONS for name in KIND_AT[key].names()}
    - {(key, KIND_AT[key].default) for key in SECTIONS}
)
SMALL = (
    *("data={train_limit: 240, test_limit: 16, image_size: 16}", "clients={count: 8, per_round: 7}", "partition=iid"),
    *("model=lenet", "local={batch_size: 8, steps: 1}", "eval.every=3"),
)
# What a rule has nothing to go by without, or what brings its later stage within three rounds.
MORE = {
    "fedcs": ["world={gflops: 1, spread: 0.5, deadline: 100}"],
    "oort": ["world={gflops: 1, spread: 0.5}"],
    "tifl": ["world={gflops: 1, spread: 0.5}"],
    "fedsae": ["world={gflops: 1, spread: 0.5, deadline: 100}", "local={epochs: 2, steps: null, batch_size: 16}"],
    "fedcor": ["selection.warmup=2"],
    "favor": ["selection.agent_rounds=2"],
}


@pytest.mark.parametrize(("section", "name"), PARTS)
def test_one_result_when_resumed_on_workers_that_get_lost(section, name):
    cluster, trials = Cluster.unreliable(seed=name), {"when it is resumed": ("resumed", "engine.trainers=2")}
    compare_runs({section: name}, [*SMALL, *MORE.get(name, []), "engine.retries=50"], cluster.context, trials)
    assert cluster.losses


@pytest.mark.parametrize(("section", "name"), PARTS)
def test_it_keeps_the_rules_of_a_gpu(section, name, tmp_path):
    few = [] if name == "bulyan" else ["clients={count: 5, per_round: 5}"]
    with fake_gpu() as gpu:
        run(tmp_path, *SMALL, *few, f"{section}={name}", *MORE.get(name, []), "rounds=2", "engine.device=cuda")
    assert gpu.operations_in_steps > 0 and not gpu.faults
