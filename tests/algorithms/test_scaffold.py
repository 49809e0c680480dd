"""SCAFFOLD."""

import pytest
import torch
from by_hand import BY_HAND, LR, close
from support import (
    TINY,
    flat,
    last_state,
    metrics,
    results,
    run,
    sizes,
    weights,
)

import fedsim
from fedsim.algorithms.scaffold import Scaffold


def test_scaffold_worked_by_hand(linear, tmp_path):
    folder = run(tmp_path, "algorithm.name=scaffold", *BY_HAND, "local.epochs=2", "rounds=2").folder
    model, shared, own = linear.start, 0, [0, 0]
    for _ in range(2):
        ends = [linear.step(model, k, 2, lambda _: shared - own[k]) for k in (0, 1)]  # noqa: B023
        own = [own[k] - shared + (model - ends[k]) / (2 * LR) for k in (0, 1)]
        model, shared = sum(ends) / 2, sum(own) / 2
    control = last_state(folder)["control"]
    assert close(weights(folder), model)
    assert torch.allclose(flat({name: control[name] for name in weights(folder)}), shared, atol=1e-5)
    assert metrics(folder)[0]["bytes_up"] == metrics(folder)[0]["bytes_down"] == 2 * 2 * 4 * 7850


def test_scaffold_with_one_client_is_fedavg(tmp_path):
    ours, theirs = (
        weights(run(tmp_path / name, f"algorithm.name={name}", *sizes(50)).folder) for name in ("scaffold", "fedavg")
    )
    assert close(ours, flat(theirs))


class ThroughAutograd(Scaffold):
    def loss(self, model, batch, extras):
        return super().loss(model, batch, extras)


@pytest.mark.parametrize("model", ["mlp", "lenet", "resnet8"])
def test_the_correction_has_the_same_bits_whether_or_not_it_goes_through_autograd(model, tmp_path):
    """The shares of the mean add up to exactly 1 in some of these batches, and not in others."""
    settings = f"model={model}", *sizes(22, 18, 25), "local.batch_size=12", "data.test_limit=8", "rounds=2"
    direct, through = (
        fedsim.run(TINY | {"algorithm": method}, settings, out=tmp_path / str(at))
        for at, method in enumerate(["scaffold", ThroughAutograd])
    )
    assert results(direct.folder) == results(through.folder)
