"""The loop over rounds. A round that loses its aggregator or its distiller starts again."""

from collections.abc import Callable
from contextlib import suppress

from fedsim.engine.dispatch import BlockDispatcher
from fedsim.engine.evaluation import Evaluator
from fedsim.engine.phases import Phases
from fedsim.engine.planning.plan import Plan
from fedsim.engine.reporting import RoundReporter
from fedsim.engine.round import run_round
from fedsim.engine.runtime.backend import ActorLost, ValueLost
from fedsim.engine.runtime.errors import WorkFailed
from fedsim.engine.runtime.pool import Pool
from fedsim.engine.scheduling.assignments import Assigner
from fedsim.engine.scheduling.choice import choose_scheduler
from fedsim.engine.server import Server
from fedsim.engine.state import RunState
from fedsim.errors import RunFailed
from fedsim.records.checkpoint.client_states import ClientStates
from fedsim.records.checkpoint.journal import RoundRecord
from fedsim.records.checkpoint.manifest import Checkpoint
from fedsim.records.recorder import Recorder


def run_rounds(
    plan: Plan,
    start: Checkpoint,
    pool: Pool,
    recorder: Recorder,
    client_states: ClientStates,
    show: Callable[[RoundRecord], None],
) -> None:
    """Runs and records all rounds after the checkpoint `start`."""
    assigner = Assigner(plan, pool, client_states)
    dispatcher = BlockDispatcher(plan, pool, assigner, client_states)
    evaluator = Evaluator(plan, pool, assigner)
    reporter = RoundReporter(plan, pool, evaluator, recorder, show)
    scheduler, server = choose_scheduler(plan, assigner), Server(plan, pool, client_states.incoming)
    phases = Phases(plan, assigner, dispatcher, server, client_states)
    reporter.replay_earlier_rounds()
    state, attempts, has_ended = RunState.from_checkpoint(start, pool), 0, False
    while not has_ended:
        pool.reconcile()
        try:
            result = run_round(
                plan,
                state,
                scheduler=scheduler,
                dispatcher=dispatcher,
                phases=phases,
                server=server,
                evaluator=evaluator,
                reporter=reporter,
            )
        except (ActorLost, ValueLost) as loss:
            dispatcher.cancel()
            attempts += 1
            if attempts > plan.settings.engine.retries:
                cause = str(loss) or "the server's result was lost"
                message = f"Gave up on round {state.round + 1} after {attempts} attempts (engine.retries): {cause}."
                raise RunFailed(message) from loss
            pool.retries += 1
        except WorkFailed:
            dispatcher.cancel()
            with suppress(WorkFailed):
                reporter.finish_previous_round()  # it is sound, and should not be lost with this one
            raise
        except BaseException:
            # There may be no trainer left to wait for.
            if all(call.done and not call.error for call in reporter.awaited_calls):
                reporter.finish_previous_round()
            raise
        else:
            reporter.add(result)
            state, attempts, has_ended = result.state, 0, result.is_last
            del result  # its evaluations hold on to the states that they were of
    dispatcher.drain()
