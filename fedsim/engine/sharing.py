"""Several runs in one process and one Ray, side by side where the nodes have room."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from fedsim.config.schema import Engine
from fedsim.engine.backend import Actor, Backend, Handle, Node, Seat
from fedsim.engine.placement import Demand, place
from fedsim.engine.ray_actors import keeping_actors
from fedsim.engine.ray_backend import RayBackend, is_private
from fedsim.engine.ray_session import joined_ray, private_ray


class Sharing:
    """Each run's driver is a thread. They take turns, and yield only to wait: torch's generator is the process's."""

    def __init__(self) -> None:
        self.turn = threading.Condition(threading.Lock())
        self.seats: dict[Actor, tuple[Backend, Seat]] = {}
        self.stopping = False
        self._starting: threading.Thread | None = None

    def run(self, jobs: Iterable[Callable[[], None]]) -> None:
        """Starts each job once the one before has its actors."""
        threads: list[threading.Thread] = []
        try:
            with self.turn:
                for job in jobs:
                    self._starting = threading.Thread(target=self._in_turn, args=[job])
                    threads.append(self._starting)
                    self._starting.start()
                    self.turn.wait_for(lambda: self._starting is None)
            for thread in threads:
                while thread in threading.enumerate():  # Ctrl-C within `join` would mark the thread as ended
                    threading.Event().wait(0.05)
        except BaseException:
            self.stopping = True
            for thread in threads:
                thread.join()
            raise

    def backend(self, engine: Engine) -> Backend:
        return _Sharer(engine, self)

    def under_way(self) -> None:
        if self._starting is threading.current_thread():
            self._starting = None
            self.turn.notify_all()

    def _in_turn(self, job: Callable[[], None]) -> None:
        with self.turn:
            try:
                job()
            finally:
                self.under_way()
                self.turn.notify_all()


@contextmanager
def shared_ray(engines: list[Engine]) -> Iterator[Sharing]:
    with ExitStack() as stack:
        if is_private(engines[0]):
            machines = [RayBackend(engine).nodes()[0] for engine in engines]
            stack.enter_context(private_ray(int(max(machine.cpus for machine in machines)), machines[0].gpus))
        else:
            stack.enter_context(joined_ray(engines[0].address))
        stack.enter_context(keeping_actors())
        yield Sharing()


@contextmanager
def warm_ray(engine: Engine, demand: Demand) -> Iterator[None]:
    """A private Ray with spare actors on their way up. Any other Ray is left alone."""
    if not is_private(engine):
        yield
        return
    with shared_ray([engine]):
        RayBackend(engine).warm_up(demand)
        yield


class _Sharer(RayBackend):
    def __init__(self, engine: Engine, sharing: Sharing) -> None:
        super().__init__(engine)
        self._sharing, self._admitted = sharing, False

    def nodes(self) -> list[Node]:
        return self._left_by_others() if self._admitted else super().nodes()

    def await_room(self, demand: Demand) -> None:
        while len(place(demand, self._left_by_others())) < len(place(demand, super().nodes())):
            self._sharing.turn.wait(1)
            self._heed_stop()
        self._admitted = True

    def spawn(self, seat: Seat) -> Actor:
        actor = super().spawn(seat)
        self._sharing.seats[actor] = self, seat
        return actor

    def release(self, seat: Seat, actor: Actor) -> None:
        del self._sharing.seats[actor]
        super().release(seat, actor)

    def kill(self, actor: Actor) -> None:
        del self._sharing.seats[actor]
        super().kill(actor)

    def wait(self, handles: list[Handle], seconds: float) -> Handle | None:
        self._heed_stop()
        self._sharing.under_way()
        self._sharing.turn.release()
        try:
            return super().wait(handles, seconds)
        finally:
            self._sharing.turn.acquire()

    def _heed_stop(self) -> None:
        if self._sharing.stopping:
            raise KeyboardInterrupt

    def _left_by_others(self) -> list[Node]:
        """A GPU serves one run at a time, since each run sizes its trainers by a whole GPU's memory."""
        left = []
        for node in super().nodes():
            held = [
                (run, seat) for run, seat in self._sharing.seats.values() if run is not self and seat.node == node.id
            ]
            gpus = sum(math.ceil(sum(s.gpus for r, s in held if r is run) - 1e-6) for run in {run for run, _ in held})
            cpus = sum(seat.cpus for _, seat in held)
            left.append(replace(node, cpus=max(node.cpus - cpus, 0), gpus=max(node.gpus - gpus, 0)))
        return left
