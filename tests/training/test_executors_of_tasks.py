"""Every executor against a plain torch loop, for each task and kind of input."""

from functools import wraps
from typing import ClassVar

import pytest
import torch
from other_data import made_up, own
from support import plan, results, run, weights
from torch.nn import functional as F

from fedsim.engine.planning.batching import resolve_batching
from fedsim.engine.planning.resources import estimate_gpu_memory
from fedsim.engine.workers.trainer import Trainer
from fedsim.tasks.built_in import Multilabel, Regression
from fedsim.training.context import Client, Fit, Round
from fedsim.training.executors.base import FitRequest
from fedsim.training.executors.choice import Executors
from fedsim.training.executors.dense_bag import BagExecutor
from fedsim.training.executors.dense_losses import dense_loss
from fedsim.training.tensors import CPU, unpack
from fedsim.training.workspace import Workspace

LOSSES = {
    "classification": F.cross_entropy,
    "regression": F.mse_loss,
    "multilabel": F.binary_cross_entropy_with_logits,
    "next-token": lambda logits, targets: torch.stack(list(map(F.cross_entropy, logits, targets))).mean(),
}
TRANSFORMER = "model={name: transformer, hidden: 8, heads: 2, layers: 1}"
LSTM = "model={name: lstm, hidden: 8, embedding: 4}"
MLP = "model={name: mlp, hidden: [8, 6]}"


def plain_loop(workspace, request):
    model, local, total = workspace.models.build().train(), request.local, 0.0
    optimizer = torch.optim.SGD(model.parameters(), local.lr, local.momentum, weight_decay=local.weight_decay)
    for indices in request.batches():
        inputs, targets = workspace.data.train.batch(indices)
        outputs = model(inputs)
        assert len(outputs) == len(targets) and (outputs.shape == targets.shape or not targets.is_floating_point())
        loss = LOSSES[workspace.settings.task.name](outputs, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() * len(indices)
    return model.state_dict(), total / request.seen


def assert_as_plain_loop(executors, *settings):
    setup = plan(*settings)
    workspace, start = Workspace(setup.settings, setup.data, CPU), unpack(setup.first_state)["model"]
    requests = [FitRequest(Client(k, Round(1, workspace), setup.rows[k], {}), Fit(start), 0) for k in range(5)]
    expected = [plain_loop(workspace, request) for request in requests]
    for name in executors.split():
        executor = getattr(Executors(workspace, lambda _: False), name)
        for trained, (state, loss) in zip(executor.fit(requests), expected, strict=True):
            torch.testing.assert_close(dict(trained.weights), dict(state), rtol=1e-4, atol=1e-5)
            assert float(trained.loss) == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("local", ["{weight_decay: 0.1}", "{momentum: 0.5}"], ids=["together", "alone"])
@pytest.mark.parametrize(
    ("task", "columns", "model"),
    [
        ("classification", 3, "model.name=linear"),
        ("regression", 1, "model.name=linear"),
        ("regression", 3, MLP),
        ("multilabel", 1, "model.name=linear"),
        ("multilabel", 3, MLP),
    ],
)
def test_dense_models_train_as_in_a_plain_loop(task, columns, model, local, tmp_path):
    data = made_up(tmp_path, "vectors", task, columns)
    assert_as_plain_loop("sequential stacked dense", *data, model, f"local={local}", "engine.dense=true")


@pytest.mark.parametrize(("task", "columns"), [("classification", 3), ("multilabel", 3), ("regression", 1)])
def test_a_bag_trains_by_hand_derived_steps_as_in_a_plain_loop(task, columns, tmp_path):
    settings = *made_up(tmp_path, "tokens", task, columns), "model=bag", "local={momentum: 0, epochs: 2}"
    assert_as_plain_loop("bag", *settings, "engine.dense=true")


@pytest.mark.parametrize(
    ("setting", "dense"),
    [("seed=1", True), ("local.momentum=0.5", False), ("local.weight_decay=0.1", False), ("algorithm=fedprox", False)],
)
def test_a_bag_has_hand_derived_steps_only_under_plain_sgd_and_the_plain_loss(setting, dense, tmp_path, monkeypatch):
    settings = *made_up(tmp_path, "tokens", "classification", 3), "model=bag", "local.momentum=0", setting
    reference = weights(run(tmp_path / "reference", *settings).folder)
    fits, fit = [], BagExecutor.fit
    monkeypatch.setattr(BagExecutor, "fit", lambda self, requests: fits.append(requests) or fit(self, requests))
    torch.testing.assert_close(weights(run(tmp_path / "auto", *settings, "engine.dense=auto").folder), reference)
    assert bool(fits) == dense


@pytest.mark.parametrize(
    ("inputs", "task", "columns", "model", "executors"),
    [
        ("tokens", "next-token", 0, TRANSFORMER, "sequential stacked"),
        ("tokens", "next-token", 0, LSTM, "sequential"),
        ("tokens", "multilabel", 3, "model.name=bag", "sequential stacked"),
        ("tokens", "classification", 3, TRANSFORMER, "stacked"),
        ("series", "regression", 2, "model={name: cnn1d, channels: [4, 6]}", "sequential stacked"),
        ("tokens", "classification", 3, own("Padded"), "sequential stacked"),
        ("tokens", "next-token", 0, own("Recurrent"), "sequential"),
        ("vectors", "regression", 1, own("Squeezing"), "sequential stacked"),
        ("vectors", "regression", 3, own("Squeezing"), "sequential"),
        ("vectors", "classification", 3, own("Squeezing"), "sequential"),
        ("vectors", "multilabel", 1, own("WithFeatures"), "sequential stacked"),
        ("dict", "regression", 1, own("Apart"), "sequential stacked"),
        ("tuple", "classification", 3, own("Apart"), "sequential stacked"),
        ("dict", "classification", 3, own("Together"), "stacked"),
        ("tuple", "multilabel", 2, own("Together"), "sequential"),
    ],
    ids=lambda value: str(value).rpartition(".py:")[2][:24],
)
def test_other_models_train_as_in_a_plain_loop(inputs, task, columns, model, executors, tmp_path, caplog):
    assert_as_plain_loop(executors, *made_up(tmp_path, inputs, task, columns), model)
    assert not caplog.messages


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_the_mean_of_a_dense_stack_is_that_of_its_clients(task, tmp_path):
    settings = *made_up(tmp_path, "vectors", task), MLP
    dense = run(tmp_path / "dense", *settings, "engine={stack: 5, dense: true}").folder
    torch.testing.assert_close(weights(dense), weights(run(tmp_path / "single", *settings).folder))


def test_a_task_with_a_loss_of_its_own_is_not_derived_by_hand():
    class Absolute(Regression):
        def loss(self, outputs, targets):
            return (outputs - targets).abs().mean(-1)

    class Noisy(Multilabel):
        def batch(self, inputs, targets):
            return inputs + 1, targets

    class WithNeeds(Regression):
        task_needs: ClassVar = {"reals"}

    assert dense_loss(WithNeeds()) and not dense_loss(Absolute()) and not dense_loss(Noisy())


@pytest.mark.parametrize(
    ("inputs", "task", "settings"),
    [
        ("vectors", "regression", [MLP, "engine={dense: true, stack: 2, block: 2}"]),
        ("tokens", "next-token", [TRANSFORMER, "model.dropout=0.2", "engine={stack: 2, block: 2}"]),
        ("series", "multilabel", [LSTM, "model.dropout=0.2"]),
    ],
)
def test_the_bits_are_the_same_if_each_block_has_a_trainer_of_its_own(inputs, task, settings, tmp_path, monkeypatch):
    settings = *made_up(tmp_path, inputs, task), *settings, "rounds=2"
    shared, train, calls = results(run(tmp_path / "one", *settings).folder), Trainer.train, []

    @wraps(train)
    def by_a_new_trainer(trainer, *arguments):
        calls.append(trainer)
        return train(Trainer(trainer.settings, trainer.workspace.data._data, CPU), *arguments)

    monkeypatch.setattr(Trainer, "train", by_a_new_trainer)
    assert results(run(tmp_path / "many", *settings).folder) == shared and len(calls) > 2


@pytest.mark.parametrize(
    ("device", "model", "tokens", "stacks", "block"),
    [
        ("cpu", TRANSFORMER, 9, True, 20),
        ("cpu", TRANSFORMER, 20_000, False, 1),
        ("cuda", TRANSFORMER, 20_000, True, 20),
        ("cuda", LSTM, 9, False, 20),
    ],
)
def test_stacks_and_blocks_allow_for_the_logits_at_each_position(device, model, tokens, stacks, block, tmp_path):
    data = made_up(tmp_path, "tokens", "next-token", tokens=tokens)
    setup = plan(*data, model, "model.hidden=2", f"partition.sizes={[1] * 40}", "clients={count: 40, per_round: 40}")
    engine = resolve_batching(setup, device).settings.engine
    assert (engine.stack > 1, engine.block) == (stacks, block)


def test_the_memory_estimate_has_room_for_the_logits_at_each_position(tmp_path):
    setup = plan(*made_up(tmp_path, "tokens", "next-token", tokens=20_000, length=50), LSTM)
    logits = 4 * 50 * 20_000
    # The logits, their softmax, and the gradients of both.
    assert 4 * logits <= (estimate_gpu_memory(setup, 64) - estimate_gpu_memory(setup, 32)) / 32 < 5 * logits
    assert estimate_gpu_memory(setup, 32, teachers=10) - estimate_gpu_memory(setup, 32) >= 9 * 32 * logits
