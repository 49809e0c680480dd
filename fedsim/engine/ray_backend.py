"""The workers as Ray actors. Ray restarts and retries nothing here: the pool does, within bounds."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch
from ray import cloudpickle, exceptions
from ray.autoscaler.sdk import request_resources
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedsim.config import plugins
from fedsim.config.schema import Engine, Experiment
from fedsim.data.dataset import Dataset
from fedsim.engine import ray_actors as actors
from fedsim.engine.backend import Actor, ActorLost, Backend, Handle, Node, Seat, ValueLost
from fedsim.engine.inline import local_gpu_memory
from fedsim.engine.jobs import in_job
from fedsim.engine.placement import Demand, place
from fedsim.engine.ray_session import joined_ray, local_cpus, private_ray
from fedsim.engine.worker import WorkFailed
from fedsim.errors import BadInput
from fedsim.records.origin import plugin_names

_THIS_MACHINE = "this machine"
_STORE_READING_SECONDS = 1.0


def is_private(engine: Engine) -> bool:
    return not (engine.address or in_job() or ray.is_initialized())


class RayBackend(Backend):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._stack = engine, ExitStack()
        self._private = is_private(engine)
        self._requested = False
        self._store_reading: tuple[float, float] = -_STORE_READING_SECONDS, 0.0
        if not self._private:
            self._stack.enter_context(joined_ray(engine.address))

    def nodes(self) -> list[Node]:
        if self._private:
            wanted = self._engine.threads * (1 if self._engine.trainers == "auto" else self._engine.trainers)
            return [Node(_THIS_MACHINE, max(local_cpus(), wanted), torch.cuda.device_count(), has_driver=True)]
        own = ray.get_runtime_context().get_node_id()
        live = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        return [Node(id, has.get("CPU", 0), int(has.get("GPU", 0)), id == own) for id, has in sorted(live.items())]

    def gpu_memory(self) -> int | None:
        if self._private:
            return local_gpu_memory()
        ask = ray.remote(num_cpus=0, num_gpus=0.001, max_retries=0)(local_gpu_memory)
        answers = [ask.options(scheduling_strategy=_on(node.id)).remote() for node in self.nodes() if node.gpus]
        ready, busy = ray.wait(answers, timeout=self._engine.start_timeout) if answers else ([], [])
        ready += ray.wait(busy, num_returns=len(busy), timeout=5)[0] if busy else []
        for answer in set(answers) - set(ready):
            ray.cancel(answer)
        if answers and not ready:
            raise BadInput("engine.device: the cluster's GPUs are all taken. Wait for them, or set engine.device=cpu.")
        return min(filter(None, ray.get(ready)), default=None)

    def prepare(self, settings: Experiment) -> None:
        with _plugins_by_value(settings):
            try:
                self._settings = cloudpickle.dumps(settings)
            except Exception as error:
                raise BadInput(
                    f"The plug-in's code cannot be sent to Ray's workers: {error}. "
                    "Make that object inside a method, or set engine.backend=inline."
                ) from error

    def start(self, data: Dataset) -> None:
        if self._private:
            (machine,) = self.nodes()
            self._stack.enter_context(private_ray(int(machine.cpus), machine.gpus))
        alone = self._private or not (self._engine.address or in_job() or len(self.nodes()) > 1)
        self._data: Handle = ray.put(data if alone else data.in_memory())

    def close(self) -> None:
        with self._stack:
            self._data = None
            if self._requested:
                request_resources(bundles=[])

    def spawn(self, seat: Seat) -> Actor:
        actor = actors.obtain(seat, "DEFAULT" if self._private else _on(seat.node))
        actor.load.remote(seat.role, self._settings, self._data)
        return actor

    def warm_up(self, demand: Demand) -> None:
        for seat, actor in [(seat, actors.obtain(seat, _on(seat.node))) for seat in place(demand, self.nodes())]:
            actors.give_back(seat, actor)

    def release(self, seat: Seat, actor: Actor) -> None:
        actors.give_back(seat, actor)

    def kill(self, actor: Actor) -> None:
        ray.kill(actor)

    def put(self, value: object) -> Handle:
        return ray.put(value)

    def call(self, actor: Actor, method: str, arguments: Sequence[object], outputs: int = 1) -> list[Handle]:
        if outputs == 1:
            return [actor.run.remote(method, *arguments)]
        return list(actor.run.options(num_returns=outputs).remote(method, *arguments))

    def wait(self, handles: list[Handle], seconds: float) -> Handle | None:
        return next(iter(ray.wait(handles, timeout=seconds)[0]), None)

    def get(self, handle: Handle) -> Any:
        try:
            return ray.get(handle, timeout=self._engine.start_timeout)
        except exceptions.RayError as error:
            cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
            if isinstance(cause, WorkFailed):
                raise cause from None
            if isinstance(cause, exceptions.ObjectLostError | exceptions.GetTimeoutError):
                raise ValueLost from error
            if isinstance(error, exceptions.RayTaskError):
                raise WorkFailed(str(error)) from None
            raise ActorLost(_cause_of_death(error)) from error

    def request(self, bundles: list[dict[str, float]]) -> None:
        if not self._private:
            self._requested = True
            request_resources(bundles=bundles)

    def store_bytes(self) -> float | None:
        if time.monotonic() - self._store_reading[0] >= _STORE_READING_SECONDS:
            total, free = (
                of.get("object_store_memory", 0) for of in (ray.cluster_resources(), ray.available_resources())
            )
            self._store_reading = time.monotonic(), total - free
        return self._store_reading[1]


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    # Hard, so that an actor whose node is gone fails where it would otherwise wait for ever.
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _cause_of_death(error: Exception) -> str:
    if isinstance(error, exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return "its node ran out of memory; lower engine.trainers or engine.block"
    if isinstance(error, exceptions.ActorUnschedulableError):
        return "its node is gone"
    return "its process ended"


@contextmanager
def _plugins_by_value(settings: Experiment) -> Iterator[None]:
    """Workers cannot import the user's files, so their code travels inside the pickle."""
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
