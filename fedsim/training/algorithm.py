"""The hooks of a federated method. Every default is FedAvg's, so a method is only its difference."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedsim.config.options import Choice
from fedsim.config.schema import ADDITIONS, Experiment
from fedsim.config.world import Buffering
from fedsim.data.batches import Batch
from fedsim.models.outputs import logits_of
from fedsim.tasks.base import cross_entropy as cross_entropy  # copies of released methods import it from here
from fedsim.tasks.base import task_of
from fedsim.tasks.inputs import ModelInputs
from fedsim.training.context import Client, ClientWork, Fit, Phase, Round, Totals, Upload
from fedsim.training.distillation.loop import Distillation
from fedsim.training.optimizers import LocalOptimizer
from fedsim.training.split import Split
from fedsim.training.tensors import State, Tensors, weights_of


class Algorithm(Choice):
    """A federated method. Its fields are its options, and all that changes passes through arguments and results."""

    # What it needs of the task and the data, such as "classes" or "images". A plug-in that does not declare this, and
    # has a hook that can see samples or outputs, is taken to need classification by cross-entropy.
    task_needs: ClassVar[Collection[str]] = ()
    # Without one, the clients' own models are evaluated, and no `model.pt` is written.
    has_global_model: ClassVar[bool] = True
    # Each client has a model for itself, which is evaluated on its own test split.
    personal: ClassVar[bool] = False
    # The cohort is one client that holds all clients' samples.
    pools_data: ClassVar[bool] = False
    # False if `loss` takes gradients itself, or lets the samples of a batch mix.
    stackable: ClassVar[bool] = True
    # Why it cannot work under `model.levels`, or under `model.mix`; None if it can.
    refuses_levels: ClassVar[str | None] = None
    refuses_mix: ClassVar[str | None] = "only averaged weights pass between its clients, and they cannot cross"
    # The same under `model.lora.ranks`.
    refuses_ranks: ClassVar[str | None] = "it has no rule for adapters of unequal rank"
    # Why it cannot work under a defence that compares uploads; None if it can.
    refuses_comparing: ClassVar[str | None] = None
    # Why nothing may act on its updates: no compression, privacy, attack on updates, defence or asynchrony.
    refuses_update_parts: ClassVar[str | None] = None
    # The server keeps a state for each client, on disk: `totals.remembered`. It then refuses those parts too.
    remembers_clients: ClassVar[bool] = False
    # Under `model.mix` the server keeps these groups for each architecture, and `init` and `refine` run for each.
    per_architecture: ClassVar[tuple[str, ...]] = ("model",)

    def network(self, model: nn.Module, width: float) -> nn.Module:
        """The module that is trained, from the experiment's own. `width` is relative to the server's."""
        return model

    def init(self, round: Round) -> State:
        """The server's first state. It may raise `BadInput` for settings that the method cannot work with."""
        return {"model": weights_of(round.model())}

    def phases(self, round: int) -> Sequence[Phase]:
        """The exchanges that come before this round's training. Each calls `broadcast`, `client` and `aggregate`."""
        return ()

    def units(self, total: int, kept: int, client: Client) -> Sequence[int]:
        """Which `kept` of a hidden layer's `total` units this client's narrower model has."""
        return range(kept)

    def broadcast(self, state: State, client: Client) -> State:
        """What this client receives; its size is the traffic down."""
        return {"model": state["model"]}

    def bytes_down(self, sent: State, client: Client) -> int | None:
        """The traffic down, where it is not the size of what `broadcast` gave."""
        return None

    def neighbours(self, client: int, round: int, settings: Experiment) -> Iterable[int]:
        """The clients whose private state this one fetches in this round. That counts as traffic, down and up."""
        return ()

    def fetch(self, kept: State, neighbour: int, client: Client) -> State:
        """Which part of a neighbour's private state this client fetches."""
        return kept

    def split(self, round: Round) -> Split | None:
        """Where the model is cut, if the server runs its later layers in each local step. That changes only costs."""
        return None

    def syncs_edge_servers(self, round: int) -> bool:
        """Whether this round ends with each edge server's exchange of a model with the cloud, which is charged."""
        return False

    def client(self, client: Client, received: State) -> ClientWork:
        """A client's round: yields each `Fit` that it wants, and returns its `Upload`.

        It yields, and does not train by itself, so that the engine can run many clients' fits at once.
        """
        trained = yield Fit(received["model"])
        return Upload(average={"model": trained.weights})

    def loss(self, model: nn.Module, batch: Batch, extras: Mapping[str, Any]) -> Tensor:
        """One loss for each sample, as a pure function of the arguments. By default, the task's."""
        return task_of(model).loss(logits_of(model, model(batch.inputs)), batch.targets)

    def gradient_offset(self, extras: Mapping[str, Any]) -> Tensors:
        """What is added to the named parameters' gradients in every local step, as a pure function."""
        return {}

    def step(self, model: nn.Module, batch: Batch, extras: Mapping[str, Any], optimizer: LocalOptimizer) -> Tensor:
        """Takes one local step, and gives the batch's mean loss. With a step of its own, a method trains one by one."""
        loss = training_loss(self, model, batch, extras).mean()
        optimizer.backward(loss)
        optimizer.step()
        return loss

    def make_proxy(self, state: State, round: Round) -> ModelInputs | None:
        """Inputs to distil on in place of `data.proxy`, from the state at the round's start."""
        return None

    def probe(self, model: nn.Module, images: ModelInputs, state: State) -> Tensors:
        """A received model's outputs on a batch of this round's proxy, each with one row for each sample."""
        return {}

    def aggregate(self, state: State, totals: Totals, round: Round) -> State:
        """The server's next state, from the round's uploads. Without privacy, it is skipped if nobody reports."""
        return state | totals.mean

    def refine(self, state: State, distillation: Distillation) -> State:
        """Server-side training, after `aggregate`."""
        return state

    def finish(self, state: State, totals: Totals, round: Round) -> State:
        """The state that the run publishes, from one more exchange with all clients after the last round."""
        return state

    def eval_model(self, state: State) -> Tensors:
        """The weights that are evaluated and saved as `model.pt`."""
        return state["model"]

    def own_model(self, state: State, client: Client) -> Tensors:
        """The weights that this client would use, for a personal method or one without a global model."""
        return client.private.get("model", state["model"])

    def warning(self, first: Mapping[str, float], latest: Mapping[str, float], settings: Experiment) -> str | None:
        """What to warn the user of, from each metric's first value and this round's. It is shown once."""
        return None

    def idle_settings(self, round: Round) -> Mapping[str, str]:
        """The settings that can have no effect in this run, with the reason. One that was set is warned of.

        A key is a dotted setting or a section, or several with spaces between them. A reason completes "since ...".
        """
        return {}

    @property
    def additions(self) -> frozenset[str]:
        """Which of fedsim's additions to `distill` have an effect: by default all, if there are teachers."""
        return frozenset(ADDITIONS if self.probes else ())

    @property
    def client_width(self) -> float:
        """The width of every client's model, relative to the server's, where `model.levels` gives none."""
        return 1.0

    @property
    def chooses_units(self) -> bool:
        """Whether narrower models need not be the leading slice, which is so if `units` is overridden."""
        return type(self).units is not Algorithm.units

    @property
    def buffering(self) -> Buffering | None:
        """The buffer of a method that is asynchronous of itself; None leaves that to `asynchrony`."""
        return None

    @property
    def needs_proxy(self) -> bool:
        """Whether `data.proxy` has to be loaded."""
        return self.probes and type(self).make_proxy is Algorithm.make_proxy

    @property
    def probes(self) -> bool:
        """Whether clients' models serve as teachers, which is so if `probe` is overridden."""
        return type(self).probe is not Algorithm.probe

    @property
    def refines(self) -> bool:
        """Whether the server trains after it has aggregated, which is so if `refine` is overridden."""
        return type(self).refine is not Algorithm.refine


def training_loss(algorithm: Algorithm, model: nn.Module, batch: Batch, extras: Mapping[str, Any]) -> Tensor:
    """The method's `loss` of each sample, with a gradient that includes its `gradient_offset`.

    The offset enters as a term whose value is zero, so that it holds however an executor takes the gradient.
    """
    losses, offset = algorithm.loss(model, batch, extras), algorithm.gradient_offset(extras)
    if not offset:
        return losses
    require_parameters(offset, dict(model.named_parameters(remove_duplicate=False)))
    terms = [((own - own.detach()) * offset[name]).sum() for name, own in model.named_parameters() if name in offset]
    return losses + torch.stack(terms).sum()


def require_parameters(offset: Tensors, parameters: Mapping[str, Tensor]) -> None:
    """Refuses a `gradient_offset` for anything but these parameters."""
    if unknown := sorted(offset.keys() - parameters.keys()):
        raise ValueError(f"`gradient_offset` should name the model's parameters, and {unknown[0]} is none of them")
