"""The one owner of a Ray connection's resources: its actors, busy and idle, its GPUs and its copies of data sets."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import ray
from ray.autoscaler.sdk import request_resources

from fedsim.config.schema import Engine
from fedsim.data.dataset import Dataset
from fedsim.engine.runtime.backend import Actor, Handle
from fedsim.engine.runtime.gpus import Gpus, local_gpus
from fedsim.engine.runtime.jobs import in_job
from fedsim.engine.runtime.placement import GPU_STEPS, ActorSpec, Node, ResourceDemand, bundles, place, use_of
from fedsim.engine.runtime.ray.actors import start_actor
from fedsim.engine.runtime.ray.gpus import GpuReservations, GpuSurvey, on_node
from fedsim.engine.runtime.ray.session import joined_ray, private_cpus, private_ray

_IDLE_SECONDS = 300.0  # after this an idle actor ends, so that an autoscaler can take its node away
_IDLE_DATA_SHARE = 0.25  # of one node's object store, for data sets that no run uses now


@dataclass(eq=False)
class Allocation:
    """What one run wants of the cluster, and what it holds."""

    demand: ResourceDemand | None = None
    specs: list[ActorSpec] = field(default_factory=list)
    data: Handle = None
    begun: bool = False  # it has had room for a round

    @property
    def is_served(self) -> bool:
        """Whether the run holds enough for a round."""
        return self.demand is not None and self.demand.is_served_by(self.specs)


class Cluster:
    """Deals actors to the runs of one process. Only connecting waits, and the runs call it one at a time."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        """Starts nothing. A private Ray will be large enough for each of these `engines`."""
        self._engines, self._address = engines, engines[0].address
        self._private = not (self._address or in_job() or ray.is_initialized())
        self._connection: ExitStack | None = None
        self._allocations: list[Allocation] = []  # the oldest first
        self._busy: dict[Actor, ActorSpec] = {}
        self._idle: dict[Actor, tuple[ActorSpec, float]] = {}  # each with the time at which it became so
        self.reused: set[Actor] = set()  # those that have been idle
        self._survey: GpuSurvey | None = None
        self._reservations = GpuReservations()
        self._data: dict[str, tuple[Handle, int]] = {}  # with its bytes; the one used last is last
        self._requested: list[dict[str, float]] = []

    def connect(self) -> None:
        """Starts or joins Ray, unless that has been done."""
        if self._connection is None:
            with ExitStack() as stack:
                if self._private:
                    stack.enter_context(private_ray(int(self._machine.cpus), self._machine.gpus))
                else:
                    stack.enter_context(joined_ray(self._address))
                self._connection = stack.pop_all()

    def adopt(self, started: ExitStack) -> None:
        """Takes over a private Ray without GPUs, and starts the two actors that every run needs."""
        self._private, self._connection = True, started
        if self._machine.gpus:  # torch has found one after all
            self._connection = None
            started.close()
            return
        node = self._machine.id
        for spec in (ActorSpec("trainer", node, self._engines[0].threads), ActorSpec("aggregator", node)):
            self._idle[start_actor(spec, "DEFAULT")] = spec, time.monotonic()

    def close(self) -> None:
        """Ends all actors, and leaves or stops Ray."""
        if self._connection is None:
            return
        with self._connection:
            self._data.clear()
            for actor in [*self._busy, *self._idle]:
                self.kill(actor)
            self._reservations.keep_only((), ())

    def nodes(self) -> list[Node]:
        """The live nodes. A private Ray need not have started."""
        if self._private:
            return [self._machine]
        self.connect()
        live = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        if self._survey:
            self._survey.update(live.values())
        usable = {id for id, answer in self._survey.answers.items() if answer.count} if self._survey else set()
        own = ray.get_runtime_context().get_node_id()
        resources = {id: live[id]["Resources"] for id in sorted(live)}
        return [
            Node(id, has.get("CPU", 0), int(has.get("GPU", 0)), id == own, id in usable)
            for id, has in resources.items()
        ]

    def gpus(self, timeout: float) -> Gpus | None:
        """What torch makes of the GPUs, or None while a node has yet to say, for up to `timeout` seconds."""
        if self._private:
            return self._local_gpus
        self._survey = self._survey or GpuSurvey()
        self.nodes()
        return self._survey.result(timeout)

    @contextmanager
    def allocation(self) -> Iterator[Allocation]:
        """A run's allocation, which ends with the block."""
        allocation = Allocation()
        self._allocations.append(allocation)
        try:
            yield allocation
        finally:
            self._allocations.remove(allocation)
            self._ask_autoscaler()

    def request(self, allocation: Allocation, demand: ResourceDemand) -> None:
        """Notes what the run could use, and tells any autoscaler."""
        allocation.demand = demand
        self._ask_autoscaler()

    def allot(self, allocation: Allocation, demand: ResourceDemand, servers: Sequence[ActorSpec]) -> list[ActorSpec]:
        """Gives the run as much of its demand as other runs leave, and ends the idle actors that are in the way."""
        nodes = self.nodes()
        older = self._allocations[: self._allocations.index(allocation)]
        # A run that has lost its node comes before one that has not begun.
        if allocation.begun or all(other.is_served for other in older if other.begun):
            allocation.specs = self._specs(allocation, demand, servers, nodes)
            allocation.begun |= allocation.is_served
        self._end_idle_actors(nodes)
        if self._connection:
            in_use = [*self._allocated(), *self._busy.values(), *(spec for spec, _ in self._idle.values())]
            self._reservations.keep_only({spec.device for spec in in_use}, {node.id for node in nodes})
        return allocation.specs

    def is_queued(self, allocation: Allocation) -> bool:
        """Whether this run lacks room while others are under way, or come before it."""
        others = [other for other in self._allocations if other is not allocation]
        return not allocation.is_served and any(
            other.is_served or (other.begun and not allocation.begun) for other in others
        )

    def avoid_gpu(self, spec: ActorSpec) -> None:
        """Notes that this actor's GPU has failed, and ends the idle actors on it."""
        self._reservations.note_failure(spec.device)
        for actor in [actor for actor, (own, _) in self._idle.items() if own.device == spec.device]:
            self.kill(actor)

    def acquire(self, spec: ActorSpec) -> Actor:
        """An idle actor with this very spec, or else a new one."""
        actor = next((actor for actor, (own, _) in self._idle.items() if own == spec), None)
        if actor is not None:
            del self._idle[actor]
            self.reused.add(actor)
        elif spec.gpu is not None and spec.reserved:
            actor = start_actor(spec, self._reservations.strategy(spec.device, pinned=not self._private))
        else:
            actor = start_actor(spec, "DEFAULT" if self._private else on_node(spec.node))
        self._busy[actor] = spec
        return actor

    def release(self, actor: Actor) -> None:
        """Keeps a healthy actor for a later run, since starting one costs seconds."""
        actor.unload.remote()
        self._idle[actor] = self._busy.pop(actor), time.monotonic()

    def kill(self, actor: Actor) -> None:
        """Ends an actor, busy or idle."""
        self._busy.pop(actor, None)
        self._idle.pop(actor, None)
        self.reused.discard(actor)
        ray.kill(actor)

    def store_data(self, allocation: Allocation, data: Dataset) -> None:
        """Gives the allocation the object store's one copy of this data set."""
        one_machine = self._private or not (self._address or in_job() or len(self.nodes()) > 1)
        key, size = f"{data.identity} {one_machine}", data.nbytes + (data.base.nbytes if data.base else 0)
        stored = self._data.pop(key, None) or (ray.put(data if one_machine else data.in_memory()), size)
        self._data[key] = stored
        allocation.data = stored[0]
        idle = [
            key for key, (handle, _) in self._data.items() if all(handle != other.data for other in self._allocations)
        ]
        while idle and sum(self._data[key][1] for key in idle) > _IDLE_DATA_SHARE * self._smallest_store():
            del self._data[idle.pop(0)]

    @cached_property
    def _local_gpus(self) -> Gpus:
        return Gpus() if all(engine.device == "cpu" for engine in self._engines) else local_gpus()

    @cached_property
    def _machine(self) -> Node:
        """A private Ray's one node. It lists only the GPUs that torch can use."""
        return Node("this machine", private_cpus(self._engines), self._local_gpus.count, has_driver=True, cuda=True)

    def _allocated(self, but: Allocation | None = None) -> list[ActorSpec]:
        return [spec for allocation in self._allocations if allocation is not but for spec in allocation.specs]

    def _specs(
        self, allocation: Allocation, demand: ResourceDemand, servers: Sequence[ActorSpec], nodes: list[Node]
    ) -> list[ActorSpec]:
        gpus = {(node.id, gpu) for node in nodes for gpu in range(demand.gpus_of(node))} if demand.gpu else set()
        taken, failed = self._reservations.taken(), self._reservations.failed()
        # A GPU that has failed is better than none, and so is the part of one that other work leaves.
        avoided = next((some for some in (taken | failed, taken) if gpus - some), set())
        specs = place(
            demand,
            nodes,
            others=self._allocated(but=allocation),
            held=allocation.specs,
            servers=servers,
            avoided=avoided,
        )
        return [
            replace(spec, reserved=False) if spec.device in taken and spec not in servers else spec for spec in specs
        ]

    def _end_idle_actors(self, nodes: list[Node]) -> None:
        """Ends the idle actors whose room a run needs, whose node has gone, or that have long been idle."""
        cpus, allocated = {node.id: node.cpus for node in nodes}, Counter(self._allocated())
        unfilled = allocated - Counter(self._busy.values())
        spare = []
        for actor, (spec, since) in self._idle.items():
            if unfilled[spec]:
                unfilled[spec] -= 1
            else:
                spare.append((actor, spec, since))
        used = use_of([*(allocated | Counter(self._busy.values())).elements(), *(spec for _, spec, _ in spare)])
        for actor, spec, since in spare:
            whole = cpus.get(spec.node, 0) if spec.gpu is None else GPU_STEPS
            # One that holds part of a GPU without a reservation keeps Ray from granting any.
            in_the_way = not spec.reserved or (bool(spec.cpus or spec.share) and used[spec.device] > whole)
            if in_the_way or spec.node not in cpus or time.monotonic() - since > _IDLE_SECONDS:
                used -= use_of([spec])
                self.kill(actor)

    def _ask_autoscaler(self) -> None:
        """Asks for the sum of all runs' demands, since Ray keeps one request for the whole cluster."""
        wanted = bundles([allocation.demand for allocation in self._allocations if allocation.demand])
        if not self._private and wanted != self._requested:
            self._requested = wanted
            request_resources(bundles=wanted)

    def _smallest_store(self) -> float:
        return float(min(node["Resources"].get("object_store_memory", 0) for node in ray.nodes() if node["Alive"]))


_open: Cluster | None = None


@contextmanager
def open_cluster(engines: Sequence[Engine]) -> Iterator[Cluster]:
    """This process's `Cluster`. The outermost use makes and closes it, and the runs within share it."""
    global _open
    if _open:
        yield _open
        return
    _open = cluster = Cluster(engines)
    try:
        yield cluster
    finally:
        _open = None
        cluster.close()
