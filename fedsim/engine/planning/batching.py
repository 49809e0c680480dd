"""The sizes of blocks and stacks. They follow from the settings and the kind of device, never from a timing."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

from fedsim.config.registry import plugin_names
from fedsim.engine.planning.activations import bytes_per_sample
from fedsim.engine.planning.plan import Plan
from fedsim.engine.runtime.determinism import deterministic_torch
from fedsim.engine.runtime.errors import WorkFailed
from fedsim.engine.workers.base import Worker, unpack_own
from fedsim.engine.workers.client_runner import ClientRunner
from fedsim.engine.workers.messages import Assignment
from fedsim.errors import BadInput
from fedsim.models.variants import Variant
from fedsim.training.executors.choice import dense_is_possible
from fedsim.training.executors.dense_stack import is_small
from fedsim.training.model_cache import ModelCache
from fedsim.training.tensors import CPU
from fedsim.training.workspace import Workspace
from fedsim.world.contexts import PartStates
from fedsim.world.parts import overrides

_SMALL_COHORT = 8  # up to here each client is its own block, so that as many trainers have work
_BLOCKS_WANTED = 64  # enough for a large pool; more only add calls and folds
_LARGEST_BLOCK = 8
_LARGEST_DENSE_STACK = 25
# By device: a stack's most clients, its most weights (a CPU's must fit the cache), and a round's fewest stacks.
_STACK_LIMITS = {"cpu": (10, 300_000, 2), "cuda": (32, 16_000_000, 4)}
# By device, the most bytes of activations in a stack's step on sequences. On a CPU, a step with more is arithmetic.
_MOST_ACTIVATIONS = {"cpu": 4 * 2**20, "cuda": 2**30}
# A step without convolutions, or in a stack, is so quick that a call with fewer would be mostly overhead.
_STEPS_WORTH_A_CALL = 150


def resolve_batching(plan: Plan, device: str) -> Plan:
    """The plan with this device, and with numbers in place of `auto` for `engine.block`, `stack` and `dense`."""
    settings, workspace = plan.settings, Workspace(plan.settings, plan.data, CPU)
    block, stack, dense = settings.engine.block, settings.engine.stack, settings.engine.dense
    if dense == "auto":
        dense = stack == "auto" and dense_is_possible(workspace, device)
    elif dense and not dense_is_possible(workspace, device):
        raise BadInput(
            "engine.dense: needs linear layers and ReLUs alone, a built-in task's plain loss, SGD without clipping, "
            "and fp32 on a CPU. It also takes bag, without momentum or weight decay. Set it to auto."
        )
    if settings.local.micro_batch or plan.data.base:
        if stack not in ("auto", 1):
            raise BadInput(
                "engine.stack: with local.micro_batch or a pretrained model, clients train one by one. Set auto."
            )
        stack = 1
    if plan.capabilities.buffering:
        if {block, stack} - {"auto", 1}:
            raise BadInput("engine.block: under asynchrony each client is a block and a stack of its own. Set auto.")
        block = stack = 1
    if stack == "auto":
        stack = _dense_stack(plan) if dense else _stack(plan, workspace, device)
        stack = stack if block == "auto" else min(stack, block)
    if block == "auto":
        block = _block(plan, workspace, stack)
    if stack > block:
        raise BadInput(f"engine.stack: {stack} clients do not fit a block of {block}. Lower it, or raise engine.block.")
    return replace(plan, settings=settings.changed("engine", device=device, block=block, stack=stack, dense=dense))


def _has_users_code(plan: Plan) -> bool:
    return any(key.startswith(("algorithm.", "model.", "task.")) for key in plugin_names(plan.settings.as_tree()))


def _block(plan: Plan, workspace: Workspace, stack: int) -> int:
    cohort = plan.settings.clients.cohort
    if cohort <= _SMALL_COHORT or (stack == 1 and (plan.data.base or _is_arithmetic(workspace))):
        return max(min(cohort // _BLOCKS_WANTED, _LARGEST_BLOCK), stack)
    steps = stack * plan.settings.local.step_count(_typical_samples(plan))
    return stack * max(min(_STEPS_WORTH_A_CALL // steps, cohort // (2 * stack)), 1)


def _dense_stack(plan: Plan) -> int:
    cohort = plan.settings.clients.cohort
    small = cohort > _SMALL_COHORT and is_small(_typical_samples(plan), plan.settings.local)
    takes_tokens = plan.data.spec.vocabulary > 0  # each client then changes rows of its own, and shares no product
    return min(_LARGEST_DENSE_STACK, math.ceil(cohort / 2)) if small and not takes_tokens else 1


def _is_arithmetic(workspace: Workspace) -> bool:
    """Whether a step's time goes into arithmetic, and not into the overhead of its calls."""
    return _has_layer(workspace, _ConvNd) or _clients_by_activations(workspace, "cpu") < 1


def _has_layer(workspace: Workspace, kind: type[nn.Module]) -> bool:
    return any(isinstance(layer, kind) for layer in _models(workspace).modules())


def _clients_by_activations(workspace: Workspace, device: str) -> float:
    """How many clients' batches fit a stack. A sequence's activations grow with its length, and the weights do not."""
    if workspace.inputs.kind in ("images", "table"):
        return math.inf
    step = workspace.settings.local.batch_size * bytes_per_sample(workspace, training=False)
    return _MOST_ACTIVATIONS[device] // max(step, 1)


def _models(workspace: Workspace) -> nn.Module:
    return nn.ModuleList(map(workspace.models.blueprint, workspace.variants.architectures))


def _typical_samples(plan: Plan) -> int:
    some = range(min(len(plan.rows), 16))
    return math.ceil(sum(len(plan.rows[client]) for client in some) / len(some))


def _stack(plan: Plan, workspace: Workspace, device: str) -> int:
    settings = plan.settings
    own_step = overrides(settings.privacy, "step") or not plan.capabilities.has_default_step
    if own_step or not plan.algorithm.stackable:
        return 1
    # On a CPU, a convolution is arithmetic already, and a grouped one is slower.
    if (
        settings.clients.cohort <= _SMALL_COHORT
        or settings.engine.compile
        or (device == "cpu" and _has_layer(workspace, _ConvNd))
        or _has_layer(workspace, nn.RNNBase)  # `vmap` has no rule for it
    ):
        return 1
    clients, weights, stacks = _STACK_LIMITS[device]
    fitting = weights // max(sum(parameter.numel() for parameter in _models(workspace).parameters()), 1)
    fitting = int(min(fitting, _clients_by_activations(workspace, device)))
    stack = max(min(clients, fitting, math.ceil(settings.clients.cohort / stacks)), 1)
    doubtful = plan.variants.architectures if stack > 1 and _has_users_code(plan) else []
    return stack if all(_stacks_faithfully(plan, variant) for variant in doubtful) else 1


class _WithoutDropout(ModelCache):
    """Builds modules whose dropout does nothing."""

    def build(self, variant: Variant | None = None, draw: int = 0) -> nn.Module:
        model = super().build(variant, draw)
        for layer in model.modules():
            if isinstance(layer, _DropoutNd):
                layer.p = 0.0  # a stack draws other masks, as good as these
        return model


def _stacks_faithfully(plan: Plan, variant: Variant) -> bool:
    """Whether three small, uneven clients come out the same in a stack as one by one.

    A user's code may be impure, or mix the samples of a batch.
    """
    settings = plan.settings.changed("local", batch_size=6, epochs=None, steps=2, optimizer="sgd", lr=1e-3)
    settings = settings.changed("engine", device="cpu", precision="fp32").changed("clients", samples_arrive_over=None)
    rows = [np.arange(size) % len(plan.data.train.labels) for size in (11, 9, 4)]
    clients = [Assignment(0, own, variant.name) for own in rows]
    results = []
    for stacks in ([[client] for client in clients], [clients]):
        worker = Worker(settings, plan.data, CPU)
        worker.workspace.models = _WithoutDropout(settings, plan.data, worker.workspace.variants, CPU)
        runner = ClientRunner(worker)
        try:
            with deterministic_torch(settings):
                state = unpack_own(plan.first_state)
                runs = (
                    run for stack in stacks for run in runner.run(stack, 1, state, PartStates(plan.first_state, CPU))
                )
                results.append({run.client.samples: run.last_fit.weights for run in runs if run.last_fit})
        except WorkFailed:  # the run itself will report it
            return False
        if runner.stack_failure:
            return False
    first = worker.workspace.models.first_weights(variant)
    alone, stacked = results
    return all(_agree(alone[key][name], stacked[key][name], first[name]) for key in alone for name in first)


def _agree(reference: Tensor, stacked: Tensor, first: Tensor) -> bool:
    return bool((stacked - reference).double().norm() <= 0.003 * (reference - first).double().norm() + 1e-6)
