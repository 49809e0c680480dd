"""The Ray actors that host the workers. Starting one costs seconds, so runs that share a Ray can hand them on."""

import gc
import signal
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from fedsim.engine.runtime.driver_node import call_here, reach_drivers_node_by
from fedsim.own_process import first_import_of_torch, keep_freed_memory

with first_import_of_torch():  # an actor's process begins with this module
    import torch

    from fedsim.config.schema import Experiment
    from fedsim.data.dataset import Dataset
    from fedsim.engine.runtime.backend import Actor, Hosted
    from fedsim.engine.runtime.determinism import deterministic_torch
    from fedsim.engine.runtime.errors import GpuFailed, WorkFailed, users_traceback
    from fedsim.engine.runtime.gpu_errors import is_gpu_fault
    from fedsim.engine.runtime.placement import ActorSpec, Role
    from fedsim.engine.runtime.ray.gpus import on_node

_CALL: Any = ray.remote(call_here)


def _call_on(node: str, *arguments: object) -> Any:
    return ray.get(
        _CALL.options(num_cpus=0, scheduling_strategy=on_node(node), enable_task_events=False).remote(*arguments)
    )


class _Host:
    """An actor that hosts one worker at a time."""

    def __init__(self) -> None:
        keep_freed_memory()
        # Ray's handler raises SystemExit inside the running hook, which would pass for the hook's own fault.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._determinism = ExitStack()
        self._worker: Any = None

    def load(self, worker: type[Hosted], pickled_settings: bytes, data: Dataset, drivers_node: str) -> None:
        """Makes a run's worker. A failure is kept, and raised by each later call."""
        is_there = ray.get_runtime_context().get_node_id() == drivers_node
        reach_drivers_node_by(call_here if is_there else partial(_call_on, drivers_node))
        try:
            settings: Experiment = cloudpickle.loads(pickled_settings)
            self._determinism.enter_context(deterministic_torch(settings))
            # An actor without a share of a GPU still sees them all.
            device = torch.device(settings.engine.device if ray.get_gpu_ids() else "cpu")
            self._worker = worker(settings, data, device)
        except Exception as error:
            where = f"The {worker.role} could not start"
            if is_gpu_fault(error):
                self._worker = GpuFailed(f"{where}: the GPU failed ({str(error).strip().splitlines()[0]})")
            else:
                self._worker = WorkFailed(f"{where}:\n{users_traceback(error)}")

    def unload(self) -> None:
        """Frees what the last run held, or ends the process if that run has left it unable to use CUDA."""
        self._worker = None
        try:
            self._determinism.close()
            if torch.cuda.is_initialized():
                gc.collect()
                torch.cuda.synchronize()  # raises after a device-side assert
                torch.cuda.empty_cache()
        except RuntimeError:
            ray.actor.exit_actor()

    def run(self, method: str, *arguments: object) -> Any:
        """Calls a method of the worker."""
        if self._worker is None:
            raise WorkFailed("The run's data did not reach a worker. Its node may lack memory or disk space.")
        if isinstance(self._worker, WorkFailed):
            raise self._worker
        return getattr(self._worker, method)(*arguments)


class TrainerActor(_Host):
    """Hosts a trainer. Each role has a class, since Ray shows an actor by its class's name."""


class AggregatorActor(_Host):
    """Hosts an aggregator."""


class DistillerActor(_Host):
    """Hosts a distiller."""


_CLASSES: dict[Role, Any] = {
    "trainer": ray.remote(TrainerActor),
    "aggregator": ray.remote(AggregatorActor),
    "distiller": ray.remote(DistillerActor),
}


def start_actor(spec: ActorSpec, strategy: object) -> Actor:
    """Asks Ray for an actor, which holds no worker until `load` is called."""
    return (
        _CLASSES[spec.role]
        .options(
            num_cpus=spec.cpus,
            num_gpus=spec.share,
            scheduling_strategy=strategy,
            max_restarts=0,
            max_task_retries=0,
            enable_task_events=False,  # or Ray's head keeps a record of every call
        )
        .remote()
    )
