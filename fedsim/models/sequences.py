"""Networks for tokens and for series: what they share, the mean of embeddings, and the LSTM."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from fedsim.config.options import option
from fedsim.models.base import Model, OneWidth, narrowed
from fedsim.tasks.inputs import PADDING_TOKEN, Inputs


class MeanOverPositions(nn.Module):
    """The mean of samples x positions x channels over the real positions. With none, it is zero."""

    def forward(self, x: Tensor, real: Tensor | None) -> Tensor:
        if real is None:
            return x.mean(1)
        return (x * real[:, :, None]).sum(1) / real.sum(1, keepdim=True).clamp_min(1)


class LastPosition(nn.Module):
    """The values of samples x positions x channels at the last real position. With none, they are zero."""

    def forward(self, x: Tensor, real: Tensor | None) -> Tensor:
        if real is None:
            return x[:, -1]
        # A mask and a sum, since the gradient of `gather` sorts on a GPU.
        numbers = real * torch.arange(1, real.shape[1] + 1, device=real.device)
        return (x * (real & (numbers == numbers.amax(1, keepdim=True)))[:, :, None]).sum(1)


class Unchanged(nn.Module):
    """Passes all positions on."""

    def forward(self, x: Tensor, real: Tensor | None) -> Tensor:
        return x


class TimeFirst(nn.Module):
    """Turns series of samples x channels x time, or of samples x time, into samples x time x channels."""

    def forward(self, series: Tensor) -> Tensor:
        return series[:, :, None] if series.dim() == 2 else series.mT


def channels_of(inputs: Inputs) -> int:
    """The number of a series' channels."""
    return inputs.shape[0] if len(inputs.shape) == 2 else 1


class SequenceNetwork(nn.Module):
    """An embedding, layers on samples x positions x channels, pooling, and a linear classifier.

    Each layer is called with the mask of the real positions, which is None unless the inputs are tokens. It is followed
    by a stage. The last stage is pooled. For tokens all are, so that no feature depends on the padding.
    """

    def __init__(
        self, inputs: Inputs, embedding: nn.Module, layers: Sequence[nn.Module], pool: type[nn.Module], size: int
    ) -> None:
        super().__init__()
        self._padded, self._per_position = inputs.vocabulary > 0, inputs.per_position
        self.embedding = embedding
        self.layers = nn.ModuleList(layers)
        self.stages = tuple(f"stage{number}" for number in range(1, len(layers) + 1))
        for name in self.stages:
            self.add_module(name, pool() if self._padded or name == self.stages[-1] else Unchanged())
        self.classifier = nn.Linear(size, len(inputs.classes))

    def forward(self, inputs: Tensor) -> Tensor:
        real = inputs != PADDING_TOKEN if self._padded else None
        x = pooled = self.embedding(inputs)
        for layer, name in zip(self.layers, self.stages, strict=True):
            x = layer(x, real)
            stage = getattr(self, name)
            if stage._forward_hooks or (name == self.stages[-1] and not self._per_position):  # else nothing reads it
                pooled = stage(x, real)
        logits: Tensor = self.classifier(x if self._per_position else pooled)
        return logits


class Bag(Model):
    """The mean of a text's token embeddings, and a linear classifier, as in fastText (Joulin et al., 2017)."""

    task_needs: ClassVar[Collection[str]] = {"tokens", "sequences", "one-prediction"}

    embedding: int = option(64, "the size of a token's embedding", ge=1, le=65_536)

    def build_for(self, inputs: Inputs, width: float) -> nn.Module:
        (size,) = narrowed((self.embedding,), width)
        return SequenceNetwork(inputs, nn.Embedding(inputs.vocabulary, size), [Unchanged()], MeanOverPositions, size)


class Recurrent(nn.Module):
    """One LSTM layer, with dropout on its outputs. Padding comes last, so no real position reads it."""

    def __init__(self, inputs: int, units: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, units, batch_first=True)
        self.dropout = nn.Dropout(dropout)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.lstm.train()  # cuDNN has no backward pass in eval mode, and one layer computes the same in both
        return self

    def forward(self, x: Tensor, real: Tensor | None) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # oneDNN has no LSTM in bf16 for many processors
            outputs: Tensor = self.dropout(self.lstm(x)[0])
        return outputs


class Lstm(OneWidth):
    """Stacked LSTM layers. It classifies by the last state, and predicts the next token from each position's."""

    task_needs: ClassVar[Collection[str]] = {"sequences"}

    embedding: int = option(32, "the size of a token's embedding; a series has none", ge=1, le=65_536)
    hidden: int = option(128, "the units of each layer", ge=1, le=65_536)
    layers: int = option(2, "the number of layers", ge=1, le=100)
    dropout: float = option(0.0, "the share of each layer's outputs that is dropped in training", ge=0, lt=1)

    def build_for(self, inputs: Inputs, width: float) -> nn.Module:
        if width < 1:
            return super().build_for(inputs, width)
        embedding = nn.Embedding(inputs.vocabulary, self.embedding) if inputs.vocabulary else TimeFirst()
        sizes = [self.embedding if inputs.vocabulary else channels_of(inputs), *[self.hidden] * (self.layers - 1)]
        layers = [Recurrent(size, self.hidden, self.dropout) for size in sizes]
        return SequenceNetwork(inputs, embedding, layers, LastPosition, self.hidden)
