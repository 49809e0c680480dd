"""Choosing the device and the trainers' shares of it, from what the cluster has."""

import logging
import math
import time
from dataclasses import replace

from fedsim.config.schema import Engine
from fedsim.data.device_samples import MOST_RESIDENT_BYTES
from fedsim.engine.planning.activations import bytes_per_sample, logit_bytes
from fedsim.engine.planning.batching import resolve_batching
from fedsim.engine.planning.plan import Plan
from fedsim.engine.planning.pretrained_memory import pretrained_bytes
from fedsim.engine.runtime.backend import Backend
from fedsim.engine.runtime.gpus import Gpus
from fedsim.engine.runtime.placement import GPU_STEPS, GpuFractions, Node, ResourceDemand, require_capacity
from fedsim.errors import BadInput
from fedsim.training.tensors import CPU
from fedsim.training.workspace import Workspace

log = logging.getLogger("fedsim")
_MOST_PER_GPU = 4  # of one run: processes take turns on a GPU, so more add memory and no speed
_LEAST_SHARE = 0.12  # a trainer's, so that a GPU holds at most eight, of all runs together
_TOKEN_SHARE = 0.01  # a distiller's, where its memory is not known
_CUDA_CONTEXT_BYTES = 800 * 2**20
_USABLE_SHARE = 0.85


def fit_to_cluster(plan: Plan, backend: Backend) -> tuple[Plan, ResourceDemand]:
    """Resolves the plan for the cluster's devices, and gives what the run could use of them.

    It refuses a request that the nodes cannot meet, once an autoscaler has had its time.
    """
    engine = plan.settings.engine
    deadline = time.monotonic() + engine.wait_for_nodes
    while True:
        gpus = Gpus() if engine.device == "cpu" else backend.gpus()
        nodes = backend.nodes()
        fitted = resolve_batching(plan, "cuda" if gpus.memory or engine.device == "cuda" else "cpu")
        if engine.device == "cuda" and gpus.problem and not gpus.memory:  # more nodes would be no different
            raise BadInput(f"engine.device: cuda asks for a GPU, but {gpus.problem} Or set engine.device=cpu.")
        demand = _demand(fitted, nodes, gpus.memory, holds_gpus=engine.device != "cpu")
        backend.request(demand)
        try:
            if engine.device == "cuda" and not gpus.memory:
                raise BadInput("engine.device: cuda asks for a GPU, and there is none. Set engine.device=cpu.")
            require_capacity(demand, nodes)
            return fitted, demand
        except BadInput:
            if time.monotonic() >= deadline:
                raise
            backend.wait([], 1)


def warn_of_unused_gpus(asked: Engine, chosen: Engine, backend: Backend) -> None:
    """Warns if the run could have used a GPU that torch cannot."""
    if (asked.device == "auto" or chosen.device == "cuda") and (problem := backend.gpus().problem):
        outcome = "This run trains on the CPU" if chosen.device == "cpu" else "This run leaves out some GPUs"
        log.warning(f"engine.device: {problem} {outcome}.")


def _demand(plan: Plan, nodes: list[Node], memory: int | None, *, holds_gpus: bool) -> ResourceDemand:
    """What the run could use. `memory` is the smallest usable GPU's.

    With `holds_gpus`, actors take shares of any GPUs that Ray lists.
    """
    engine, distiller = plan.settings.engine, plan.capabilities.refines
    useful = math.ceil(plan.settings.clients.cohort / int(engine.block))
    aggregators = plan.aggregators
    if engine.backend == "inline":
        return ResourceDemand(1, useful, 1, distiller, aggregators=aggregators)
    trainers = None if engine.trainers == "auto" else engine.trainers
    demand = ResourceDemand(
        trainers, useful, engine.threads, distiller, cuda=engine.device == "cuda", aggregators=aggregators
    )
    if not (demand.cuda or (holds_gpus and any(node.gpus for node in nodes))):
        return demand
    if engine.trainers_per_gpu != "auto":
        # So many trainers fit on a GPU even if each is another run's, and brings its own distiller.
        count = engine.trainers_per_gpu
        return replace(
            demand, gpu=GpuFractions(count, _share((1 - _TOKEN_SHARE) / count), _share(_TOKEN_SHARE / count))
        )
    return replace(demand, gpu=_shares_by_memory(plan, [node for node in nodes if demand.gpus_of(node)], memory))


def _shares_by_memory(plan: Plan, nodes: list[Node], memory: int | None) -> GpuFractions:
    """Each actor's share of a GPU, by its share of the memory, so that runs whose shares fit together fit too."""
    engine, local, distill = plan.settings.engine, plan.settings.local, plan.settings.distill

    def needed(batch_size: int, stack: int = 1, teachers: int = 0) -> float:
        if not memory:
            return 0
        # In hundredths, so that similar runs can take over one another's actors.
        return math.ceil(100 * estimate_gpu_memory(plan, batch_size, stack, teachers) / (_USABLE_SHARE * memory)) / 100

    gpus, cores = sum(node.gpus for node in nodes), sum(node.cpus for node in nodes) // engine.threads
    if engine.trainers != "auto":
        wanted = math.ceil(engine.trainers / max(gpus, 1))
    else:
        wanted = min(_MOST_PER_GPU, int(cores // gpus)) if gpus else _MOST_PER_GPU
    # Where a trainer and the distiller seem not to fit one GPU, they are tried anyway: the footprint is an estimate.
    teachers = distill.teachers or plan.settings.clients.cohort
    distiller = min(max(needed(distill.batch_size, 1, teachers), _TOKEN_SHARE), 0.5) if plan.capabilities.refines else 0
    trainer = needed(local.samples_at_once, int(engine.stack))
    count = max(min(wanted, int(round((1 - distiller) / trainer, 6)) if trainer else wanted), 1)
    return GpuFractions(count, _share(min(max(trainer, _LEAST_SHARE), (1 - distiller) / count)), distiller)


def _share(fraction: float) -> float:
    """The fraction, rounded down to Ray's steps."""
    return math.floor(round(fraction * GPU_STEPS, 6)) / GPU_STEPS


def estimate_gpu_memory(plan: Plan, batch_size: int, stack: int = 1, teachers: int = 0) -> int:
    """The bytes that one actor needs on a GPU, from what autograd keeps of a trial batch on the CPU."""
    state = sum(packed.buffer.nbytes for packed in plan.first_state.values())
    # The state received, read and averaged; for each client its weights, gradient, two moments and upload.
    fixed = _CUDA_CONTEXT_BYTES + min(plan.data.nbytes, 4 * MOST_RESIDENT_BYTES) + (3 + 5 * stack) * state
    if plan.data.base:
        return fixed + pretrained_bytes(plan.settings, plan.data, batch_size)
    workspace = Workspace(plan.settings, plan.data, CPU)
    per_sample = bytes_per_sample(workspace, training=True)
    # Activations with their gradients, or a batch in inference, which keeps about a quarter as much.
    inferred = workspace.inference_batch_on("cuda")
    activations = max(2 * batch_size * stack, inferred // 4) * per_sample
    # Logits for each position count in full: in inference, and for each teacher of a batch.
    activations += max(inferred, teachers * batch_size) * 2 * logit_bytes(workspace)
    return fixed + activations
