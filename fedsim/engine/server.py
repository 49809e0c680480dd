"""The server's steps of a round, as the driver calls them on the aggregator and the distiller."""

import logging
import time
from pathlib import Path

from fedsim.engine.planning.plan import Plan
from fedsim.engine.runtime.calls import Remote, RemoteCall
from fedsim.engine.runtime.pool import Pool
from fedsim.engine.state import ServerResult, TrainingResult
from fedsim.engine.workers.aggregator import Aggregator
from fedsim.engine.workers.distiller import Distiller
from fedsim.engine.workers.messages import AggregationStep, ServerReport
from fedsim.records.outputs.columns import FigureNames, of_rounds
from fedsim.training.context import TRAIN
from fedsim.training.tensors import PackedState
from fedsim.world.parts import overrides

log = logging.getLogger("fedsim")


class Server:
    """Has the aggregator and the distiller, which already hold the round's blocks, make the next state."""

    def __init__(self, plan: Plan, pool: Pool, state_folder: Path) -> None:
        self._settings, self._pool, self._state_folder = plan.settings, pool, state_folder
        self._shards = range(plan.aggregators if plan.aggregators > 1 else 0)  # a lone aggregator has the whole mean
        self._names = FigureNames(of_rounds(plan.metrics.reported))
        self._warned_of_giving_up = False

    def has_work(self, training: TrainingResult) -> bool:
        """Whether any upload has arrived. Always under `seal`, and under noise, whose absence would tell."""
        arrived = any(report.status == "ok" for report in training.reports)
        return arrived or overrides(self._settings.privacy, "release", "seal")

    def keeps_account(self, training: TrainingResult) -> bool:
        """Whether the privacy mechanism has to hear of clients that have trained, even if no upload is used."""
        return bool(training.reports) and overrides(self._settings.privacy, "after_round")

    def aggregate(self, number: int, before: ServerResult, phase: str = TRAIN) -> ServerResult:
        """Averages the uploads into the state."""
        started = time.perf_counter()
        step, label = AggregationStep(number, phase, self._state_folder), f"round {number}"
        calls = [
            self._pool.queue(Aggregator, shard).submit_pair(
                Aggregator.mean_of_shard, before.state, step, shard, label=label
            )
            for shard in self._shards
        ]
        shards = [self._pool.result(call)[1] for call in calls]
        call = self._pool.queue(Aggregator).submit_pair(Aggregator.aggregate, before.state, step, *shards, label=label)
        result = self._finish("aggregate", call, before, started)
        if result.given_up and not self._warned_of_giving_up:
            self._warned_of_giving_up = True
            log.warning(
                f"privacy: {self._settings.privacy.name} gave up round {number}, since too few updates arrived. "
                "The column privacy_given_up marks every such round."
            )
        return result

    def refine(self, number: int, before: ServerResult, start: Remote[PackedState]) -> ServerResult:
        """Trains the aggregated state on the server. `start` is the state at the round's start."""
        call = self._pool.queue(Distiller).submit_pair(
            Distiller.refine, before.state, number, start, before.rejected, label=f"round {number}"
        )
        return self._finish("distill", call, before, time.perf_counter())

    def _finish(
        self,
        step: str,
        call: RemoteCall[tuple[ServerReport, Remote[PackedState]]],
        before: ServerResult,
        started: float,
    ) -> ServerResult:
        report, state = self._pool.result(call)
        return ServerResult(
            state=self._pool.fetch(state),
            figures=before.figures | self._names.apart(report.figures),
            evaluation=before.evaluation | report.evaluation,
            rejected=before.rejected | report.rejected,
            diverged_in=None if report.finite else call.role,
            seconds=before.seconds | {step: time.perf_counter() - started},
            remembered=before.remembered | report.remembered,
        )
