"""Local training of `bag` under plain SGD, with the gradients derived by hand.

A step touches only the rows of its batch's tokens. `sequential.py` is the reference for what it computes.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsim.config.schema import Local
from fedsim.models.sequences import MeanOverPositions, SequenceNetwork, Unchanged
from fedsim.tasks.inputs import PADDING_TOKEN
from fedsim.training.context import Trained
from fedsim.training.executors.base import Executor, FitRequest
from fedsim.training.executors.dense import DenseLayer, implements, windows
from fedsim.training.executors.dense_losses import DenseLoss
from fedsim.training.optimizers import is_plain_sgd
from fedsim.training.workspace import Workspace

_MODULES = [SequenceNetwork, nn.Embedding, nn.ModuleList, Unchanged, MeanOverPositions, nn.Linear]
_WEIGHTS = ["embedding.weight", "classifier.weight", "classifier.bias"]


def is_bag(model: nn.Module) -> bool:
    """Whether the model is `bag` as it was built, with all of its weights trained."""
    modules = list(model.modules())
    if any(module._forward_hooks or module._forward_pre_hooks for module in modules):
        return False
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return list(map(type, modules)) == _MODULES and trained == list(model.state_dict()) == _WEIGHTS


def implements_for_bag(local: Local) -> bool:
    """Whether the step does all that these settings ask for. Momentum and weight decay would change every row."""
    return implements(local) and is_plain_sgd(local)


class BagExecutor(Executor):
    """Trains `bag` without autograd."""

    def __init__(self, workspace: Workspace, loss: DenseLoss) -> None:
        self._loss = loss
        self._bags = {variant for variant in workspace.variants.all if is_bag(workspace.models.blueprint(variant))}

    def accepts(self, requests: Sequence[FitRequest]) -> bool:
        first = requests[0]
        return first.client.round.variant in self._bags and first.fit.is_plain and implements_for_bag(first.local)

    def fit(self, requests: Sequence[FitRequest]) -> Iterator[Trained]:
        return map(self._fit_one, requests)

    @torch.no_grad()
    def _fit_one(self, request: FitRequest) -> Trained:
        first_table, weight, bias = (request.fit.weights[name] for name in _WEIGHTS)
        table, lr = first_table.clone(memory_format=torch.contiguous_format), request.lr
        classifier, total = DenseLayer(weight, bias, request.local, lr), torch.zeros(())
        widest = max(request.client.round.inputs.shape[0], len(bias))
        with torch.inference_mode():  # the results were made outside it, so an algorithm may still change them
            for tokens, labels, sizes in windows(request, widest):
                real = tokens != PADDING_TOKEN
                shares = real / real.sum(1, keepdim=True).clamp_min(1)
                parts = tokens, shares, self._loss.targets(labels, len(bias)), torch.ones(len(labels))
                batches = zip(*(part.split_with_sizes(sizes) for part in parts), strict=True)
                logits = torch.cat([self._step(table, classifier, lr, *batch) for batch in batches])
                total += self._loss.total(logits, labels)
        weights = dict(zip(_WEIGHTS, (table, classifier.weight, classifier.bias), strict=True))
        return Trained(weights, total / request.seen, request.steps, lr)

    def _step(
        self,
        table: Tensor,
        classifier: DenseLayer,
        lr: float,
        tokens: Tensor,
        shares: Tensor,
        targets: Tensor,
        ones: Tensor,
    ) -> Tensor:
        """Takes one step on a batch, and gives the logits from before it. A text's mean weighs by `shares`."""
        means = F.embedding_bag(tokens, table, mode="sum", per_sample_weights=shares)
        logits = torch.addmm(classifier.bias, means, classifier.transposed)
        errors = self._loss.errors(logits, targets)
        of_tokens = shares[:, :, None] * errors.mm(classifier.weight)[:, None]
        table.index_add_(0, tokens.flatten(), of_tokens.flatten(0, 1), alpha=-lr / len(tokens))
        classifier.step(errors.t(), means, ones)
        return logits
