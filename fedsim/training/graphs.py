"""A step's forward and backward pass as one CUDA graph.

Launching a small network's kernels one by one takes Python longer than it takes the GPU to run them. Cutting the batch
and the optimiser's step stay outside the graph, so that one recording serves every client, rate and optimiser.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedsim.data.batches import Batch


class RecordedPass:
    def __init__(self, model: nn.Module, example: Batch, backpropagate: Callable[[Batch], Tensor]) -> None:
        """Recording moves the model's buffers and torch's generator, so set both afterwards."""
        self._batch, self._graph = Batch(*(part.clone() for part in example)), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            backpropagate(self._batch)  # the libraries set themselves up, which a graph cannot hold
        with torch.cuda.graph(self._graph, stream=stream):
            self._loss = backpropagate(self._batch)
        self._gradients = [(parameter, parameter.grad) for parameter in model.parameters()]

    def replay(self, batch: Batch) -> Tensor:
        """The loss, with the gradients in place. The next replay overwrites both."""
        for own, given in zip(self._batch, batch, strict=True):
            own.copy_(given)
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._loss
