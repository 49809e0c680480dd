"""Keeps the trainers supplied with a round's blocks, and hands their results to the servers in block order."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from fedsim.engine.planning.plan import Plan
from fedsim.engine.runtime.backend import ValueLost
from fedsim.engine.runtime.calls import Remote, RemoteCall
from fedsim.engine.runtime.errors import WorkFailed
from fedsim.engine.runtime.pool import Pool
from fedsim.engine.scheduling.assignments import Assigner
from fedsim.engine.scheduling.base import RoundPlan
from fedsim.engine.state import RunState, TrainingResult
from fedsim.engine.workers.aggregator import Aggregator
from fedsim.engine.workers.distiller import Distiller
from fedsim.engine.workers.messages import Block, BlockPosition, BlockReport, BlockSums
from fedsim.engine.workers.trainer import Trainer
from fedsim.records.checkpoint.client_states import Change, ClientStates
from fedsim.records.checkpoint.pending_states import PendingStates
from fedsim.records.outputs.columns import OF_CLIENTS, FigureNames
from fedsim.training.context import FINISH, TRAIN
from fedsim.training.distillation.teachers import TeacherOutputs

log = logging.getLogger("fedsim")
TrainingCall = RemoteCall[tuple[BlockReport, Remote[list[TeacherOutputs]], *tuple[Remote[BlockSums], ...]]]


@dataclass
class Training:
    """A round whose blocks are being trained, and what those that are averaged so far have reported."""

    round_plan: RoundPlan
    state: RunState  # at its start, but for what earlier phases have made of the server's
    pending: PendingStates  # what the clients keep from earlier phases
    started: float = field(default_factory=time.perf_counter)
    blocks: list[BlockReport] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    @property
    def blocks_left(self) -> int:
        """How many of its blocks are not averaged yet."""
        return len(self.round_plan.blocks) - len(self.blocks)


class BlockDispatcher:
    """Has blocks trained. About twice as many as there are trainers are under way, which bounds memory."""

    def __init__(self, plan: Plan, pool: Pool, assigner: Assigner, client_states: ClientStates) -> None:
        self._plan, self._pool, self._assigner, self._client_states = plan, pool, assigner, client_states
        self._under_way: dict[tuple[int, int], TrainingCall] = {}  # by round and first client
        self._names = FigureNames(OF_CLIENTS)
        self._warned_of_stack = False

    def train_until(self, training: Training, calls: Sequence[RemoteCall[Any]]) -> None:
        """Has the round's blocks trained and averaged until these other calls are done, or no block is left."""
        while training.blocks_left and not all(call.done for call in calls):
            if self._submit_next(training).done:
                self._average_next(training)
            else:
                self._pool.step()

    def finish(self, training: Training) -> TrainingResult:
        """Has the round's other blocks trained and averaged."""
        while training.blocks_left:
            self._submit_next(training)
            self._average_next(training)
        reports = [report for block in training.blocks for report in block.clients]
        gpu_bytes = max((block.gpu_bytes for block in training.blocks), default=0)
        return TrainingResult(reports, training.changes, gpu_bytes, time.perf_counter() - training.started)

    def cancel(self) -> None:
        """Drops the blocks that are under way."""
        self._pool.cancel(self._under_way.values())
        self._under_way.clear()

    def drain(self) -> None:
        """Waits for blocks of later rounds that were submitted early, so that their trainers can serve another run."""
        for call in self._under_way.values():
            with suppress(WorkFailed):
                self._pool.result(call)

    def _submit_next(self, training: Training) -> TrainingCall:
        """Submits the next block to be averaged and as many more as may be under way, and gives its call."""
        round_plan, index = training.round_plan, len(training.blocks)
        most = 2 * max(self._pool.size, 1)
        coming = round_plan.blocks[index : index + most]
        # A teacher is run under the state that it arrives at, so it cannot train before its round.
        if not self._plan.capabilities.has_teachers and round_plan.number < self._plan.settings.rounds:
            coming += round_plan.later_blocks[: most - len(coming)]
        for block in coming:
            if _key(block) not in self._under_way and (block is coming[0] or len(self._under_way) < most):
                self._under_way[_key(block)] = self._submit(block, round_plan.number, training)
        return self._under_way[_key(coming[0])]

    def _average_next(self, training: Training) -> None:
        """Waits until the servers hold the next block, and stores its clients' private states."""
        number, index = training.round_plan.number, len(training.blocks)
        block = training.round_plan.blocks[index]
        block_report = self._hand_to_servers(training.state, index, block)
        self._warn_once(block_report.stack_failure)
        reports = []
        for report in block_report.clients:
            if report.private is not None and block.phase != TRAIN:
                training.pending.add(report.client, report.private)
            elif report.private is not None:
                training.changes.append(self._client_states.add(report.client, number, report.private))
            reports.append(replace(report, private=None, columns=self._names.apart(report.columns)))
        training.blocks.append(replace(block_report, clients=reports))

    def _submit(self, block: Block, number: int, training: Training) -> TrainingCall:
        state, seen_from = training.state, block.round + (block.phase == FINISH)
        assignments = [self._assigner.with_private_state(one, seen_from, training.pending) for one in block.assignments]
        others = f" and {len(assignments) - 1} more" if len(assignments) > 1 else ""
        arrival = number if self._plan.capabilities.has_teachers else block.round  # only teachers depend on it
        return self._pool.queue(Trainer).submit_split(
            Trainer.train,
            state.server_at(block.round),
            replace(block, assignments=assignments, state_folder=self._client_states.incoming),
            state.server_at(arrival),
            arrival,
            parts=self._plan.aggregators,
            label=f"client {assignments[0].client}{others} of round {block.round}",
        )

    def _hand_to_servers(self, state: RunState, index: int, block: Block) -> BlockReport:
        """Waits for a block, and passes its results on. Until the servers hold them, they can vanish with a node."""
        number = state.round + 1
        position = BlockPosition(number, index, block.discount)
        pool, training, label = self._pool, self._under_way[_key(block)], f"round {number}"
        while True:
            report, teachers, *shards = pool.result(training)
            calls = [
                pool.queue(Aggregator, shard).submit(Aggregator.add_block, state.server, position, sums, label=label)
                for shard, sums in enumerate(shards)
            ]
            if self._plan.capabilities.refines and block.phase == TRAIN:
                calls.append(pool.queue(Distiller).submit(Distiller.add_block, number, index, teachers, label=label))
            lost = False
            for call in calls:
                try:
                    pool.result(call)
                except ValueLost:
                    lost = True
            if not lost:
                del self._under_way[_key(block)]
                return report
            pool.retry(training)

    def _warn_once(self, stack_failure: str | None) -> None:
        if stack_failure and not self._warned_of_stack:
            self._warned_of_stack = True
            log.warning(f"Some clients train one by one, since they cannot be stacked: {stack_failure}")


def _key(block: Block) -> tuple[int, int]:
    return block.round, block.assignments[0].client
