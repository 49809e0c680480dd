"""Local training, one client at a time, through autograd. It is the reference for what the other executors compute."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.config.plugins import is_built_in, is_users_hook
from fedsim.data.batches import BatchIndices
from fedsim.format1 import Purpose
from fedsim.models import PRETRAINED
from fedsim.models.variants import Variant
from fedsim.training.algorithm import Algorithm, require_parameters
from fedsim.training.context import Trained
from fedsim.training.executors.base import Executor, FitRequest, Loss, joined_batch
from fedsim.training.norms import statistics_names, tolerating_lone_sample
from fedsim.training.optimizers import LocalOptimizer, Optimizer, is_plain_sgd
from fedsim.training.tensors import Tensors, weights_of
from fedsim.training.workspace import Workspace

_DENSE_UP_TO = 100_000  # weights of an embedding, for which the whole gradient costs less than a sparse one


class SequentialExecutor(Executor):
    """Trains each client in turn on one reused module. It accepts any fit."""

    def __init__(self, workspace: Workspace, loss: Loss) -> None:
        self._workspace, self._loss = workspace, loss
        self._optimizers: dict[Variant, Optimizer] = {}
        self._full_batch_loss = _compiled(loss) if workspace.settings.engine.compile else loss
        settings = workspace.settings
        # The two shortcuts below rest on how a built-in model's gradients come about on a CPU. On a GPU, adding sparse
        # rows that repeat is not deterministic without a sort, and a user's layers may not expect sparse gradients.
        is_known = (
            workspace.device.type == "cpu"
            and not settings.engine.compile
            and settings.model.name not in PRETRAINED
            and type(settings.algorithm).loss is Algorithm.loss
            and all(is_built_in(variant.recipe) for variant in workspace.variants.all)
            and not is_users_hook(settings.algorithm.network)
        )
        has_offset = type(settings.algorithm).gradient_offset is not Algorithm.gradient_offset
        self._may_be_sparse, self._may_add_offset = is_known and not has_offset, is_known and has_offset

    def accepts(self, requests: Sequence[FitRequest]) -> bool:
        return True

    def fit(self, requests: Sequence[FitRequest]) -> list[Trained]:
        return [self._fit_one(request) for request in requests]

    def _fit_one(self, request: FitRequest) -> Trained:
        model = self._workspace.models.load(request.fit.weights, "local", request.client.round.variant).train()
        for embedding in self._sparse_embeddings(model, request):
            embedding.sparse = True  # until the module is lent again
        with _training_only(model, request.fit.only):
            return self._train(model, request)

    def _sparse_embeddings(self, model: nn.Module, request: FitRequest) -> list[nn.Embedding]:
        """The embeddings of which a step need only touch the batch's rows. That is so under plain SGD."""
        if (
            not (self._may_be_sparse and request.fit.is_plain and is_plain_sgd(request.local))
            or request.local.micro_batch
        ):
            return []
        return [
            layer for layer in model.modules() if type(layer) is nn.Embedding and layer.weight.numel() > _DENSE_UP_TO
        ]

    def _train(self, model: nn.Module, request: FitRequest) -> Trained:
        workspace, fit, lr = self._workspace, request.fit, request.lr
        optimizer = self._fresh_optimizer(model, request)
        if fit.optimizer_state:
            optimizer.load(fit.optimizer_state)
        workspace.seed_torch(Purpose.LOCAL_TRAINING, *request.seed_key)
        total = torch.zeros((), device=workspace.device)
        adds_offset = self._may_add_offset and not (request.local.micro_batch or request.client.round.roles.ties)
        parameters = dict(model.named_parameters()) if adds_offset else {}
        for step, indices in enumerate(request.batches()):
            extras = {**fit.extras, "step": step}
            if fit.step:
                batch = joined_batch([request], [indices])
                with workspace.autocast(), tolerating_lone_sample(model, len(indices)):
                    loss = fit.step(model, batch, extras, LocalOptimizer(optimizer, lr)).mean()
            elif adds_offset:
                algorithm, batch = workspace.settings.algorithm, joined_batch([request], [indices])
                with workspace.autocast(), tolerating_lone_sample(model, len(indices)):
                    loss = algorithm.loss(model, batch, extras).mean()
                optimizer.backward(loss)
                _add_offset(parameters, algorithm.gradient_offset(extras), len(indices))
                optimizer.apply(lr)
            else:
                loss = self._backward(model, request, indices, extras, optimizer)
                optimizer.apply(lr)
            total.add_(loss.detach(), alpha=len(indices))
            if fit.after_step:
                fit.after_step(model, step)
        state = {} if fit.optimizer_state is None else optimizer.state()
        return Trained(weights_of(model), total / request.seen, request.steps, lr, state)

    def _backward(
        self, model: nn.Module, request: FitRequest, indices: BatchIndices, extras: dict[str, Any], optimizer: Optimizer
    ) -> Tensor:
        """Sets the gradients to those of a batch's mean loss, one micro-batch at a time, and gives that loss."""
        full = request.local.samples_at_once
        losses = []
        for start in range(0, len(indices), full):
            part = indices[start : start + full]
            loss_of = self._full_batch_loss if len(part) == full > 1 else self._loss
            batch = joined_batch([request], [part])
            with self._workspace.autocast(), tolerating_lone_sample(model, len(part)):
                loss = loss_of(model, batch, extras).mean()
            losses.append(loss if len(part) == len(indices) else loss * (len(part) / len(indices)))
            optimizer.backward(losses[-1], adds=start > 0)
        return sum(losses[1:], losses[0])

    def _fresh_optimizer(self, model: nn.Module, request: FitRequest) -> Optimizer:
        if request.fit.also or request.fit.only is not None:
            return Optimizer(
                [*model.parameters(), *(tensor.requires_grad_() for tensor in request.fit.also)], request.local
            )
        variant = request.client.round.variant
        if variant not in self._optimizers or self._optimizers[variant].settings != request.local:
            self._optimizers[variant] = Optimizer(model.parameters(), request.local)
        self._optimizers[variant].reset()
        return self._optimizers[variant]


def _add_offset(parameters: Mapping[str, Tensor], offset: Tensors, batch_size: int) -> None:
    """Adds a method's `gradient_offset` to the gradients. It gives the bits of `training_loss`, in fewer passes."""
    require_parameters(offset, parameters)
    factor = _sum_of_shares(batch_size)
    for name, own in offset.items():
        if (parameter := parameters[name]).requires_grad:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.add_(own.detach() if factor == 1 else own.detach() * factor)


@cache
def _sum_of_shares(count: int) -> float:
    """The gradient of a batch's mean loss by a term that every sample's loss has. It is 1, but for rounding."""
    return float((torch.ones(count) / count).sum())


@contextmanager
def _training_only(model: nn.Module, names: Collection[str] | None) -> Iterator[None]:
    """Freezes all but the named weights for a while. None freezes nothing."""
    if names is None:
        yield
        return
    frozen = [own for name, own in model.named_parameters() if own.requires_grad and name not in names]
    for name in statistics_names(model) - set(names):
        model.get_submodule(name.rpartition(".")[0]).eval()
    try:
        for parameter in frozen:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_()


def _compiled(loss: Loss) -> Loss:
    """The loss under `torch.compile`.

    Which kernels a batch gets must not depend on what this process compiled before, or runs would not repeat.
    """
    torch.compiler.reset()
    compiled: Loss = torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True)(
        torch.compile(loss, dynamic=False)
    )
    return compiled
