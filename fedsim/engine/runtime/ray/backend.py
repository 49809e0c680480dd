"""The workers as Ray actors. Ray restarts and retries nothing here: the pool does, within bounds."""

import importlib
import io
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle, exceptions

from fedsim.config import plugins
from fedsim.config.registry import plugin_names
from fedsim.config.schema import Engine, Experiment
from fedsim.data.dataset import Dataset
from fedsim.engine.runtime.backend import Actor, ActorLost, Backend, GpuLost, Handle, Hosted, ValueLost
from fedsim.engine.runtime.errors import GpuFailed, WorkFailed
from fedsim.engine.runtime.gpus import Gpus
from fedsim.engine.runtime.placement import ActorSpec, Node, ResourceDemand
from fedsim.engine.runtime.ray.cluster import open_cluster
from fedsim.errors import BadInput

_STORE_READING_SECONDS = 1.0
_POLL_SECONDS = 0.2


class RayBackend(Backend):
    """One run's view of the `Cluster`, from which it gets its actors and data."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._stack = engine, ExitStack()
        self._cluster = self._stack.enter_context(open_cluster([engine]))
        self._allocation = self._stack.enter_context(self._cluster.allocation())
        self._store_reading: tuple[float, float] = -_STORE_READING_SECONDS, 0.0

    def nodes(self) -> list[Node]:
        return self._cluster.nodes()

    def gpus(self) -> Gpus:
        while (gpus := self._cluster.gpus(self._engine.start_timeout)) is None:
            self.wait([], _POLL_SECONDS)
        return gpus

    def prepare(self, settings: Experiment) -> None:
        with _plugins_by_value(settings):
            try:
                self._settings = _pickled(settings)
            except Exception as error:
                raise BadInput(
                    f"The plug-in's code cannot be sent to Ray's workers: {error}. "
                    "Make that object inside a method, or set engine.backend=inline."
                ) from error

    @property
    def queued(self) -> bool:
        return self._cluster.is_queued(self._allocation)

    def wait_for_capacity(self, demand: ResourceDemand) -> None:
        self.allot(demand, [])
        while self.queued:
            self.wait([], _POLL_SECONDS)
            self.allot(demand, [])

    def start(self, data: Dataset) -> None:
        self._cluster.connect()
        self._cluster.store_data(self._allocation, data)

    def close(self) -> None:
        self._stack.close()

    def allot(self, demand: ResourceDemand, servers: Sequence[ActorSpec]) -> list[ActorSpec]:
        return self._cluster.allot(self._allocation, demand, servers)

    def spawn(self, spec: ActorSpec, worker: type[Hosted]) -> Actor:
        actor = self._cluster.acquire(spec)
        actor.load.remote(worker, self._settings, self._allocation.data, ray.get_runtime_context().get_node_id())
        return actor

    def release(self, actor: Actor) -> None:
        self._cluster.release(actor)

    def kill(self, actor: Actor) -> None:
        self._cluster.kill(actor)

    def put(self, value: object) -> Handle:
        return ray.put(value)

    def call(self, actor: Actor, method: str, arguments: Sequence[object], outputs: int = 1) -> list[Handle]:
        if outputs == 1:
            return [actor.run.remote(method, *arguments)]
        return list(actor.run.options(num_returns=outputs).remote(method, *arguments))

    def wait(self, handles: list[Handle], seconds: float) -> Handle | None:
        if not handles:
            time.sleep(seconds)
            return None
        return next(iter(ray.wait(handles, timeout=seconds)[0]), None)

    def get(self, handle: Handle) -> Any:
        try:
            return ray.get(handle, timeout=self._engine.start_timeout)
        except exceptions.RayError as error:
            cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
            if isinstance(cause, GpuFailed):
                raise GpuLost(str(cause).partition(": ")[2]) from error
            if isinstance(cause, WorkFailed):
                raise cause from None
            if isinstance(cause, exceptions.ObjectLostError | exceptions.GetTimeoutError):
                raise ValueLost from error
            if isinstance(error, exceptions.RayTaskError):
                raise WorkFailed(str(error)) from None
            raise ActorLost(_cause_of_death(error)) from error

    def is_reused(self, actor: Actor) -> bool:
        return actor in self._cluster.reused

    def avoid_gpu(self, spec: ActorSpec) -> None:
        self._cluster.avoid_gpu(spec)

    def request(self, demand: ResourceDemand) -> None:
        self._cluster.request(self._allocation, demand)

    def store_bytes(self) -> float | None:
        if time.monotonic() - self._store_reading[0] >= _STORE_READING_SECONDS:
            total, free = (
                of.get("object_store_memory", 0) for of in (ray.cluster_resources(), ray.available_resources())
            )
            self._store_reading = time.monotonic(), total - free
        return self._store_reading[1]


def _cause_of_death(error: Exception) -> str:
    if isinstance(error, exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return "its node ran out of memory; lower engine.trainers or engine.block"
    if isinstance(error, exceptions.ActorUnschedulableError):
        return "its node is gone"
    return "its process ended"


class _Pickler(cloudpickle.CloudPickler):
    """Cloudpickle, which here also copes with torch's special modules."""

    def reducer_override(self, thing: Any) -> Any:
        """Sends modules such as `torch.classes` by name. They are of classes of their own, which cloudpickle misses."""
        if issubclass(type(thing), ModuleType) and type(thing) is not ModuleType:
            for name, module in list(sys.modules.items()):
                if module is thing:
                    return importlib.import_module, (name,)
        return super().reducer_override(thing)  # type: ignore[no-untyped-call]


def _pickled(settings: Experiment) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(settings)  # type: ignore[no-untyped-call]
    return file.getvalue()


@contextmanager
def _plugins_by_value(settings: Experiment) -> Iterator[None]:
    """Makes the code of the user's files travel inside the pickle, since workers cannot import them."""
    references = plugin_names(settings.as_tree()).values()
    modules = {module for reference in references for module in plugins.user_modules(reference)}
    modules = {module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()}
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
