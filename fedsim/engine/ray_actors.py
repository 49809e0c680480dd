"""The Ray actors that host the workers. Starting one costs seconds, so runs that share a Ray can hand them on."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray import cloudpickle

from fedsim.importing import first_import_of_torch

with first_import_of_torch():  # an actor's process begins with this module
    import torch

    from fedsim.config.schema import Experiment
    from fedsim.data.dataset import Dataset
    from fedsim.engine.arithmetic import pinned_arithmetic
    from fedsim.engine.backend import WORKERS, Actor, Role, Seat
    from fedsim.engine.worker import WorkFailed, users_traceback


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel when they are freed, so each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for them
        ctypes.CDLL(None).mallopt(trim_threshold, 512 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)  # the most that it takes


class _Host:
    def __init__(self) -> None:
        _keep_freed_memory()
        self._pin = ExitStack()
        self._worker: Any = None

    def load(self, role: Role, pickled_settings: bytes, data: Dataset) -> None:
        try:
            settings: Experiment = cloudpickle.loads(pickled_settings)
            self._pin.enter_context(pinned_arithmetic(settings))
            # An actor without a share of a GPU still sees them all.
            device = torch.device(settings.engine.device if ray.get_gpu_ids() else "cpu")
            self._worker = WORKERS[role](settings, data, device)
        except Exception as error:
            self._worker = WorkFailed(f"The {role} could not start:\n{users_traceback(error)}")

    def unload(self) -> None:
        self._pin.close()
        self._worker = None

    def run(self, method: str, *arguments: object) -> Any:
        if self._worker is None:
            raise WorkFailed("The run's data did not reach a worker. Its node may lack memory or disk space.")
        if isinstance(self._worker, WorkFailed):
            raise self._worker
        return getattr(self._worker, method)(*arguments)


class TrainerActor(_Host):
    pass


class AggregatorActor(_Host):
    pass


class DistillerActor(_Host):
    pass


_CLASSES: dict[Role, Any] = {
    "trainer": ray.remote(TrainerActor),
    "aggregator": ray.remote(AggregatorActor),
    "distiller": ray.remote(DistillerActor),
}
_spares: list[tuple[Seat, Actor]] | None = None
_spares_lock = threading.Lock()


@contextmanager
def keeping_actors() -> Iterator[None]:
    """Within this, a run leaves its actors to the next."""
    global _spares
    if _spares is not None:
        yield
        return
    _spares = []
    try:
        yield
    finally:
        spares, _spares = _spares, None
        for _, actor in spares:
            ray.kill(actor)


def obtain(seat: Seat, strategy: object) -> Actor:
    with _spares_lock:
        for spare in [spare for spare in _spares or () if (spare[0].role, spare[0].node) == (seat.role, seat.node)]:
            assert _spares is not None
            _spares.remove(spare)
            if spare[0] == seat:
                return spare[1]
            ray.kill(spare[1])  # it holds what the new one needs
    return (
        _CLASSES[seat.role]
        .options(
            num_cpus=seat.cpus,
            num_gpus=seat.gpus,
            scheduling_strategy=strategy,
            max_restarts=0,
            max_task_retries=0,
            enable_task_events=False,  # or Ray's head keeps a record of every call
        )
        .remote()
    )


def give_back(seat: Seat, actor: Actor) -> None:
    if _spares is None:
        ray.kill(actor)
    else:
        actor.unload.remote()
        _spares.append((seat, actor))
