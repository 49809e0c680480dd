"""Putting a module back as it was, so that one use of it leaves nothing for the next."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from fedsim.models.pretrained.freezing import base_tensors
from fedsim.tasks.inputs import Field, Inputs, ModelInputs

_IMMUTABLE = frozenset({type(None), bool, int, float, str})


class Snapshot:
    """Remembers a module's attributes, modes, hooks and unsaved buffers; with `weights`, its `state_dict` too.

    Everything is restored in place, since a hook or another layer may hold the same list or tensor.
    """

    def __init__(self, model: nn.Module, *, weights: bool = False) -> None:
        self._parameters = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        self._containers: list[tuple[Any, Any]] = []
        self._restorers: list[Callable[[], object]] = []
        self._seen = set() if weights else set(map(id, model.state_dict(keep_vars=True).values()))
        self._seen.update(map(id, base_tensors(model)))
        for layer in model.modules():
            self._remember(vars(layer), type(layer).__module__)

    def restore(self) -> None:
        """Puts back all that was remembered, and clears the parameters' gradients."""
        for container, content in self._containers:
            if container or content:
                container.clear()
                if isinstance(container, dict | set):
                    container.update(content)
                else:
                    container.extend(content)
        for restorer in self._restorers:
            restorer()
        for parameter, trains in self._parameters:
            parameter.requires_grad = trains
            parameter.grad = None

    def _remember(self, thing: Any, home: str) -> None:
        """Records how to restore an attribute's value and all that the value holds.

        `home` is the Python module of the layer's class. Objects of other libraries, such as loggers, are left alone.
        """
        if type(thing) in _IMMUTABLE or id(thing) in self._seen or isinstance(thing, nn.Module):
            return
        self._seen.add(id(thing))
        if isinstance(thing, dict):
            self._containers.append((thing, dict(thing) if thing else ()))  # most are a layer's empty lists of hooks
            for part in thing.values():
                self._remember(part, home)
        elif isinstance(thing, set):
            self._containers.append((thing, list(thing)))
        elif isinstance(thing, list | deque | tuple):
            if not isinstance(thing, tuple):
                self._containers.append((thing, list(thing)))
            for part in thing:
                self._remember(part, home)
        elif isinstance(thing, Tensor):
            if thing.is_leaf and thing.layout == torch.strided and 0 not in thing.stride():  # else it is not writable
                self._restorers.append(partial(_copy, thing, thing.detach().clone()))
        elif isinstance(thing, np.ndarray) and thing.flags.writeable:
            self._restorers.append(partial(np.copyto, thing, thing.copy()))
        elif isinstance(thing, torch.Generator | np.random.RandomState):
            self._restorers.append(partial(thing.set_state, thing.get_state()))  # type: ignore[arg-type]
        elif isinstance(thing, np.random.Generator):
            self._restorers.append(partial(setattr, thing.bit_generator, "state", thing.bit_generator.state))
        elif type(thing) is random.Random:
            self._restorers.append(partial(thing.setstate, thing.getstate()))
        elif isinstance(thing, SimpleNamespace) or (type(thing).__module__ == home and hasattr(thing, "__dict__")):
            self._remember(vars(thing), home)


def _copy(tensor: Tensor, saved: Tensor) -> None:
    tensor.detach().copy_(saved)


@contextmanager
def trial(model: nn.Module) -> Iterator[None]:
    """Lets the block run or change a module on the CPU, and restores the module afterwards.

    The block leaves torch's CPU generator as it was, and counts as no work.
    """
    with outside_the_run(), torch.random.fork_rng(devices=[]):
        snapshot = Snapshot(model, weights=True)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            snapshot.restore()


@contextmanager
def outside_the_run() -> Iterator[None]:
    """Suspends the caller's dispatch modes, inference mode, `no_grad` and CPU autocast within the block.

    A module is built on first use, which may be within any hook and under that hook's modes.
    """
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def trial_inputs(inputs: Inputs) -> ModelInputs:
    """A batch of two made-up samples, the same on every call."""
    generator = torch.Generator().manual_seed(0)

    def made_up(field: Field) -> Tensor:
        dtype, shape = getattr(torch, field.dtype), (2, *field.shape)
        if dtype.is_floating_point:
            return torch.randn(shape, generator=generator, dtype=dtype)
        if inputs.vocabulary > 1:
            return torch.randint(1, inputs.vocabulary, shape, generator=generator)
        return torch.full(shape, dtype == torch.bool, dtype=dtype)  # a mask that hides nothing; an index that exists

    return inputs.made_by(made_up)
