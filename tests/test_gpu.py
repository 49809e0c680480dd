"""The CUDA path. Skipped without a GPU."""

import pytest
import torch
from support import TINY, first_weights, flat, metrics, plugin, results, run, weights
from test_contract import CASES, NORMED
from torch import nn

import fedsim
from fedsim.engine.ray_actors import keeping_actors
from fedsim.engine.ray_session import private_ray
from fedsim.testing import check_algorithm

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = "engine.device=cuda"


@pytest.fixture(scope="module")
def ray_with_gpu():
    with private_ray(cpus=3, gpus=1), keeping_actors():
        yield


@pytest.fixture
def no_tf32(monkeypatch):
    """Its ten bits would hide a small mistake."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("case", CASES)
def test_a_run_repeats_when_resumed_and_agrees_with_the_cpu(case, tmp_path, no_tf32):
    algorithm, *more = CASES[case]
    settings = f"algorithm.name={algorithm}", "local.lr=0.02", *more
    whole = run(tmp_path / "whole", *settings, CUDA).folder
    run(tmp_path / "resumed", *settings, CUDA, "rounds=1")
    assert results(run(tmp_path / "resumed", *settings, CUDA, resume=True).folder) == results(whole)
    on_cpu = run(tmp_path / "cpu", *settings, "rounds=1").folder
    # Dropout draws other masks on a GPU.
    assert metrics(whole)[0]["loss"] == pytest.approx(metrics(on_cpu)[0]["loss"], rel=0.05 if NORMED in more else 1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_result_on_any_number_of_actors_that_share_a_gpu(precision, ray_with_gpu):
    check_algorithm("fedcd", [CUDA, "model.name=resnet18", "local.batch_size=4", f"engine.precision={precision}"])


@pytest.mark.parametrize("model", ["mlp", "lenet", "resnet8", f"{{name: {plugin('parts.py:Normed')}, dropout: 0}}"])
def test_a_stack_equals_one_by_one_within_rounding(model, tmp_path, caplog, no_tf32):
    settings = f"model={model}", "rounds=1", "local.lr=1e-3"
    stacked, single = (flat(weights(run(tmp_path / n, CUDA, *settings, f"engine.stack={n}").folder)) for n in "41")
    assert not caplog.messages  # it did not fall back
    assert (stacked - single).norm() <= 0.003 * (single - flat(first_weights(*settings))).norm()


def test_a_layer_without_a_deterministic_kernel_names_the_switch(tmp_path):
    layers = nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(18, 10)
    settings = TINY | {"model": {"name": nn.Sequential(*layers)}}
    with pytest.raises(fedsim.RunFailed, match=r"adaptive_avg_pool2d.* cannot repeat .*engine\.deterministic=false"):
        fedsim.run(settings, [CUDA], out=tmp_path / "strict")
    assert fedsim.run(settings, [CUDA, "engine.deterministic=false"], out=tmp_path / "free").rounds == 3
