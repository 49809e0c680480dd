"""Which executor runs a fit. That follows from the settings and the fit, never from a timing, so that runs repeat."""

from collections.abc import Callable, Sequence
from functools import partial

from fedsim.training.algorithm import training_loss
from fedsim.training.capabilities import Capabilities
from fedsim.training.executors.base import Executor, FitRequest
from fedsim.training.executors.dense import DenseExecutor, dense_layers, implements
from fedsim.training.executors.dense_bag import BagExecutor, implements_for_bag, is_bag
from fedsim.training.executors.dense_losses import dense_loss
from fedsim.training.executors.sequential import SequentialExecutor
from fedsim.training.executors.stacked import StackedExecutor
from fedsim.training.workspace import Workspace


def dense_is_possible(workspace: Workspace, device: str) -> bool:
    """Whether `engine.dense` can be true for this run on this kind of device."""
    settings = workspace.settings
    if device != "cpu" or settings.engine.precision != "fp32" or settings.engine.compile or settings.local.micro_batch:
        return False
    if not dense_loss(settings.task) or workspace.inputs.fields:
        return False
    capabilities = Capabilities.of(settings)
    if not (capabilities.has_default_loss and capabilities.has_default_step):
        return False
    models = map(workspace.models.blueprint, workspace.variants.all)
    if workspace.inputs.dtype == "float32":
        return implements(settings.local) and all(map(dense_layers, models))
    return implements_for_bag(settings.local) and all(map(is_bag, models))


class Executors:
    """One trainer's executors."""

    def __init__(self, workspace: Workspace, is_transient: Callable[[Exception], bool]) -> None:
        """An error that `is_transient` comes from the machine, and says nothing of the work."""
        loss = partial(training_loss, workspace.settings.algorithm)
        by_hand = dense_loss(workspace.settings.task) if workspace.settings.engine.dense is True else None
        takes_tokens = workspace.inputs.vocabulary > 0
        self.dense = DenseExecutor(workspace, by_hand) if by_hand and not takes_tokens else None
        self.bag = BagExecutor(workspace, by_hand) if by_hand and takes_tokens else None
        self.stacked = StackedExecutor(workspace, loss, is_transient)
        self.sequential = SequentialExecutor(workspace, loss)

    def choose(self, requests: Sequence[FitRequest]) -> Executor:
        """The fastest executor that accepts these requests."""
        fastest_first = self.dense, self.bag, self.stacked, self.sequential
        return next(executor for executor in fastest_first if executor and executor.accepts(requests))
