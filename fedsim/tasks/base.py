"""The hooks of a task. Every default is classification's, so a task is only its difference."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from fedsim.config.options import Choice
from fedsim.errors import BadInput
from fedsim.tasks.inputs import PADDING_TOKEN, ModelInputs, Targets
from fedsim.tasks.metrics import Accuracy, Metric


class Task(Choice):
    """What is learnt. It is immutable, and its fields are its options."""

    targets: ClassVar[Targets] = "class"

    @property
    def metrics(self) -> Sequence[Metric]:
        """What every evaluation reports. The first is the main metric, by which rounds and runs are compared."""
        return [Accuracy()]

    @property
    def standardizes_targets(self) -> bool:
        """Whether the model learns numbers at mean 0 and deviation 1. Metrics and predictions have the data's units."""
        return False

    def batch(self, inputs: ModelInputs, targets: Tensor) -> tuple[ModelInputs, Tensor]:
        """A training batch as the loss gets it, such as with augmentation. It keeps its samples, in their order."""
        return inputs, targets

    def forward(self, model: Callable[..., Any], inputs: ModelInputs) -> Any:
        """Calls the model. Every `model(inputs)`, in any method's hooks too, goes through this."""
        return model(inputs)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One loss for each sample, as a pure function."""
        return cross_entropy(outputs, targets)

    def scored(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions that count in an evaluation, with a row for each. `loss` and the metrics get these."""
        return outputs, targets

    def strata(self, targets: NDArray[Any], training_targets: NDArray[Any]) -> NDArray[np.int64] | None:
        """For each sample a number from 0, which partitions and splits treat as its class; None if there is none."""
        return targets if self.targets == "class" else None

    def probabilities(self, outputs: Tensor) -> Tensor:
        """The probabilities that these outputs stand for. By default it follows `targets`."""
        if self.targets == "numbers":
            raise BadInput("A regression has no probabilities. Call `predict`.")
        return outputs.sigmoid() if self.targets == "labels" else outputs.softmax(-1)

    def predictions(self, outputs: Tensor, names: Sequence[str]) -> list[Any]:
        """What a saved model answers for each row of outputs. `names` are those of its columns."""
        if self.targets == "numbers":
            return list((outputs[:, 0] if len(names) == 1 else outputs).tolist())
        if self.targets == "labels":
            return [[name for name, has in zip(names, row, strict=True) if has] for row in (outputs > 0).tolist()]
        return [names[label] for label in self.probabilities(outputs).argmax(-1).tolist()]

    def soft_targets(self, outputs: Tensor, temperature: float) -> Tensor:
        """What a student learns from a teacher's outputs, in a form that can be averaged over teachers.

        By default it follows `targets`: a softmax for classes and tokens, a sigmoid for labels, numbers as they are.
        """
        if self.targets == "numbers":
            return outputs
        return torch.sigmoid(outputs / temperature) if self.targets == "labels" else (outputs / temperature).softmax(-1)

    def distillation_loss(self, outputs: Tensor, soft_targets: Tensor, temperature: float) -> Tensor:
        """A student's mean loss on a batch, which has a row for each prediction.

        By default it is the squared error for numbers, and else T² times the KL divergence from the soft targets.
        """
        if self.targets == "numbers":
            return (outputs - soft_targets).square().mean()
        logits = outputs / temperature
        if self.targets == "labels":  # each is a choice between two classes
            logits = torch.stack([logits, torch.zeros_like(logits)], -1).flatten(0, -2)
            soft_targets = torch.stack([soft_targets, (1 - soft_targets).clamp_min(0)], -1).flatten(0, -2)
        return F.kl_div(F.log_softmax(logits, -1), soft_targets, reduction="batchmean") * temperature**2

    def per_sample(self, values: Tensor, inputs: ModelInputs) -> Tensor:
        """One value for each sample, from one for each prediction: for tokens, their mean with the padding left out."""
        if self.targets != "tokens":
            return values
        unpadded: Tensor = inputs != PADDING_TOKEN
        return torch.where(unpadded, values, 0).sum(1) / unpadded.sum(1).clamp_min(1)

    def overrides(self, *hooks: str) -> bool:
        """Whether it has any of these hooks of its own."""
        return any(getattr(type(self), hook) is not getattr(Task, hook) for hook in hooks)

    @property
    def is_plain_classification(self) -> bool:
        """Whether it trains by the cross-entropy of the model's own outputs, on batches as they are."""
        return self.targets == "class" and not self.overrides("batch", "forward", "loss")


_CLASSIFICATION = Task()
_is_under_vmap = torch._C._are_functorch_transforms_active


def task_of(model: object) -> Task:
    """The task that a run's module was built for."""
    task: Task = getattr(model, "__dict__", {}).get("fedsim_task", _CLASSIFICATION)
    return task


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of each sample. It is 0 for a label that names no class, such as -1.

    Torch's own falls back to Python under `vmap`, and `gather`'s gradient sorts on a GPU.
    """
    if labels.dim() != 1:
        raise ValueError(
            "`cross_entropy` takes one class for each sample. For any task, use `task_of(model).loss(outputs, targets)`"
        )
    if logits.is_cpu and logits.dim() == 2 and labels.dtype == torch.int64 and not _is_under_vmap():
        with suppress(IndexError):  # torch's own refuses a label that names no class
            return F.cross_entropy(logits.float(), labels, reduction="none")  # the same bits, in fewer calls
    named = labels[:, None] == torch.arange(logits.shape[-1], device=labels.device)
    return -torch.where(named, F.log_softmax(logits.float(), -1), 0).sum(-1)
