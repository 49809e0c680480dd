"""Local SGD for a chain of linear layers and ReLUs under a built-in task's loss, with the gradients derived by hand.

On a CPU, half of such a step is autograd's bookkeeping and the writing and reading of gradients. Here one product adds
each gradient straight into the weights, which stay in the cache. `sequential.py` is the reference for what it computes.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.config.schema import Local
from fedsim.training.context import Trained
from fedsim.training.executors.base import Executor, FitRequest
from fedsim.training.executors.dense_losses import DenseLoss
from fedsim.training.executors.dense_stack import DenseStack, is_small
from fedsim.training.tensors import Tensors
from fedsim.training.workspace import Workspace

# The keys of `local` that may differ from their defaults. Any other key, also a new one, rules this executor out.
_IMPLEMENTED = {"epochs", "steps", "batch_size", "lr", "momentum", "weight_decay", "augment", "schedule"}
_VALUES_AT_ONCE = 500_000  # of inputs or outputs: cut and scaled together, which spares calls and still fits the cache


def dense_layers(model: nn.Module) -> list[str] | None:
    """The names of the linear layers, if the model is nothing but those with a ReLU between each two."""
    modules = list(model.named_modules(remove_duplicate=False))
    if any(module._forward_hooks or module._forward_pre_hooks for _, module in modules):
        return None
    leaves = [(name, module) for name, module in modules if type(module).forward is not nn.Sequential.forward]
    steps = [(n, m) for n, m in leaves if not (type(m) is nn.Flatten and (m.start_dim, m.end_dim) == (1, -1))]
    kinds = [type(module) for _, module in steps]
    names = [name for name, _ in steps[::2]]
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    chained = kinds == [nn.Linear, nn.ReLU] * (len(kinds) // 2) + [nn.Linear] and type(leaves[0][1]) is nn.Flatten
    plain = trained == list(model.state_dict()) == [f"{name}.{part}" for name in names for part in ("weight", "bias")]
    return names if chained and plain else None


def implements(local: Local) -> bool:
    """Whether the hand-derived step does all that these settings ask for."""
    fields = type(local).model_fields
    return all(getattr(local, name) == fields[name].default for name in fields.keys() - _IMPLEMENTED)


class DenseLayer:
    """One linear layer of one client, with its momentum."""

    def __init__(self, weight: Tensor, bias: Tensor, local: Local, lr: float) -> None:
        self.weight, self.bias = weight.clone(memory_format=torch.contiguous_format), bias.clone()
        self.transposed = self.weight.T
        self._local, self._lr = local, lr
        self._velocity = [torch.zeros_like(own) for own in (self.weight, self.bias) if local.momentum]

    def step(self, errors: Tensor, inputs: Tensor, ones: Tensor) -> None:
        """One step of SGD. `errors` is the summed loss's gradient at the layer's outputs, as outputs x images."""
        local, lr, size = self._local, self._lr, ones.shape[0]
        if not self._velocity:
            self.weight.addmm_(errors, inputs, beta=1 - lr * local.weight_decay, alpha=-lr / size)
            self.bias.addmv_(errors, ones, beta=1 - lr * local.weight_decay, alpha=-lr / size)
            return
        self._velocity[0].addmm_(errors, inputs, beta=local.momentum, alpha=1 / size)
        self._velocity[1].addmv_(errors, ones, beta=local.momentum, alpha=1 / size)
        for own, velocity in zip((self.weight, self.bias), self._velocity, strict=True):
            if local.weight_decay:
                velocity.add_(own, alpha=local.weight_decay)
            own.sub_(velocity, alpha=lr)


class DenseExecutor(Executor):
    """Trains an MLP or a linear model without autograd."""

    def __init__(self, workspace: Workspace, loss: DenseLoss) -> None:
        self._loss = loss
        self._names = {variant: dense_layers(workspace.models.blueprint(variant)) for variant in workspace.variants.all}

    def accepts(self, requests: Sequence[FitRequest]) -> bool:
        first = requests[0]
        return first.fit.is_plain and implements(first.local) and bool(self._names[first.client.round.variant])

    def fit(self, requests: Sequence[FitRequest]) -> Iterator[Trained]:
        """Trains the small clients that start from the same weights together, and the rest one by one."""
        first = requests[0].fit.weights
        joins = [
            is_small(len(request.rows), request.local)
            and all(map(Tensor.is_set_to, request.fit.weights.values(), first.values()))
            for request in requests
        ]
        together = iter(self.stack(list(compress(requests, joins))) if sum(joins) > 1 else ())
        for request, joined in zip(requests, joins, strict=True):
            trained = next(together, None) if joined else None
            # A client that has finished idles along in the stack, and may overflow there alone.
            yield trained if trained and trained.loss.isfinite() else self._fit_alone(request)

    def stack(self, requests: Sequence[FitRequest]) -> DenseStack:
        """Trains small clients that start from the same weights."""
        return DenseStack.train(self._names[requests[0].client.round.variant] or [], requests, self._loss)

    @torch.no_grad()
    def _fit_alone(self, request: FitRequest) -> Trained:
        first, lr, names = request.fit.weights, request.lr, self._names[request.client.round.variant] or []
        layers = [DenseLayer(first[f"{name}.weight"], first[f"{name}.bias"], request.local, lr) for name in names]
        total, widest = torch.zeros(()), max(layers[0].weight.shape[1], len(layers[-1].bias))
        with torch.inference_mode():  # the results were made outside it, so an algorithm may still change them
            for images, labels, sizes in windows(request, widest):
                targets = self._loss.targets(labels, len(layers[-1].bias))
                batches = (part.split_with_sizes(sizes) for part in (images, targets, torch.ones(len(labels))))
                logits = torch.cat([_step(layers, self._loss, *batch) for batch in zip(*batches, strict=True)])
                total += self._loss.total(logits, labels)
        weights: Tensors = {}
        for name, layer in zip(names, layers, strict=True):
            weights |= {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}
        return Trained(weights, total / request.seen, request.steps, lr)


def windows(request: FitRequest, widest: int) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
    """The inputs and targets of several batches end to end, and the length of each. A sample has `widest` values."""
    batches, count = request.batches(), max(_VALUES_AT_ONCE // widest // request.local.batch_size, 1)
    while window := list(islice(batches, count)):
        images, labels = request.batch(np.concatenate(window))
        yield images.reshape(len(labels), -1), labels, [len(indices) for indices in window]


def _step(layers: list[DenseLayer], loss: DenseLoss, images: Tensor, targets: Tensor, ones: Tensor) -> Tensor:
    """Takes one step on a batch, and gives the logits from before it."""
    inputs = [images]
    for layer in layers[:-1]:
        inputs.append(torch.addmm(layer.bias, inputs[-1], layer.transposed).relu_())
    logits = torch.addmm(layers[-1].bias, inputs[-1], layers[-1].transposed)
    errors = loss.errors(logits, targets)
    for layer, input in zip(layers[:0:-1], inputs[:0:-1], strict=True):
        below = errors.mm(layer.weight).mul_(input.sign())  # ReLU's slope
        layer.step(errors.t(), input, ones)
        errors = below
    layers[0].step(errors.t(), images, ones)
    return logits
