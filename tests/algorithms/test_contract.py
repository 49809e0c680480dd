"""What every registered algorithm promises: one result, however it is run."""

import pytest
from cases import CASES
from emulation import Cluster
from support import LINEAR, metrics, plugin, results, run

from fedsim.testing import check_algorithm, compare_runs

ON_RAY = "fedcd", "scaffold", "private state, dropout, blocks and shards", "asynchronous teachers"
EMULATED_TRIALS = {
    "on 3 trainers, under eval.every=2": ("sparse", "engine.trainers=3", "eval.every=2"),
    "when it is resumed on 2 trainers": ("resumed", "engine.trainers=2"),
}


@pytest.mark.parametrize("case", CASES)
def test_one_result_on_workers_that_finish_in_any_order_and_get_lost(case):
    algorithm, *overrides = CASES[case]
    cluster = Cluster.unreliable(seed=case)
    compare_runs({"algorithm": algorithm}, [*overrides, "engine.retries=50"], cluster.context, EMULATED_TRIALS)
    assert cluster.losses


@pytest.mark.parametrize("case", ON_RAY)
def test_one_result_on_ray(case, shared_ray):
    algorithm, *overrides = CASES[case]
    check_algorithm(algorithm, overrides)


def test_the_emulated_cluster_catches_hidden_state():
    with pytest.raises(AssertionError, match="The result changes"):
        compare_runs({"algorithm": plugin("methods.py:Hoarding")}, [LINEAR], Cluster().context, EMULATED_TRIALS)


def test_the_contract_catches_hidden_state(shared_ray):
    with pytest.raises(AssertionError, match="changes on 1 Ray trainer"):
        check_algorithm(plugin("methods.py:Hoarding"), [LINEAR])


def test_rounds_between_evaluations_have_no_accuracy(tmp_path):
    assert [row["accuracy"] is None for row in metrics(run(tmp_path, "eval.every=2").folder)] == [True, False, False]


def test_another_seed_gives_another_result(tmp_path):
    assert run(tmp_path / "a").weights_sha256 != run(tmp_path / "b", "seed=1").weights_sha256


def test_algorithms_with_one_seed_are_paired(tmp_path):
    first, second = (results(run(tmp_path / name, f"algorithm.name={name}").folder) for name in ("fedavg", "fedcd"))
    assert first["clients"][:4] == second["clients"][:4]  # round 1: same cohort, weights and batches, so same losses
    assert first["clients"][4:] != second["clients"][4:]


def test_config_yaml_gives_the_same_result(tmp_path):
    import fedsim

    first = run(tmp_path / "a", "algorithm.name=fedcd", "clients.fraction=0.5", "local.schedule.name=cosine")
    assert results(fedsim.run(first.folder / "config.yaml", out=tmp_path / "b").folder) == results(first.folder)
