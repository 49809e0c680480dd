"""The plan of a run: everything that can be checked and decided before a worker starts."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from fedsim.config import plugins
from fedsim.config.registry import plugin_names
from fedsim.config.schema import ADDITIONS, Clients, Distill, Experiment
from fedsim.config.validation import build
from fedsim.data.dataset import Dataset, Loader, load_dataset
from fedsim.data.held_out import with_client_count, without_held_out_clients, without_held_out_sites
from fedsim.data.population import Population
from fedsim.data.preprocessing import preprocessed
from fedsim.data.source import Rows
from fedsim.engine.planning.bypass import require_no_bypass
from fedsim.engine.planning.model_checks import try_model, try_units
from fedsim.engine.planning.pretrained import with_base, with_model_files, with_models_tokenizer
from fedsim.engine.planning.task_checks import require_fitting_task, require_room_for_outputs
from fedsim.engine.planning.time_checks import require_possible_over_time
from fedsim.engine.runtime.determinism import deterministic_torch
from fedsim.engine.runtime.errors import WorkFailed, exits_as_failures, users_traceback
from fedsim.engine.runtime.jobs import reading_on_the_head
from fedsim.engine.workers.base import Worker, groups_of_parts, server_contexts, unpack_own
from fedsim.engine.workers.cost_model import after_phase, in_phase, run_without_training
from fedsim.engine.workers.flops import FlopCounter
from fedsim.engine.workers.messages import Assignment
from fedsim.engine.workers.shards import shard_count
from fedsim.errors import BadInput
from fedsim.format1 import PARTITION_HASH, TRACE_HASH, Purpose
from fedsim.models.default import with_default_model
from fedsim.models.variants import Variant, Variants
from fedsim.models.weights_file import read_weights
from fedsim.records.outputs.metric_specs import MetricSpec, require_targets, specs_of
from fedsim.records.provenance import Provenance
from fedsim.records.tracking.trackers import require_clients
from fedsim.tasks.scores import Metrics
from fedsim.training.algorithm import Algorithm
from fedsim.training.capabilities import Capabilities, phases_of
from fedsim.training.context import FINISH, Client, Round, Upload
from fedsim.training.tensors import CPU, PackedState, State, pack, size_of
from fedsim.world.compatibility import (
    check_parts,
    needs_signature,
    require_fitting,
    require_possible,
    require_unguarded,
    require_within_reach,
)
from fedsim.world.contexts import PartStates, Setup
from fedsim.world.parts import in_hook, parts_of
from fedsim.world.systems.devices import Fleet
from fedsim.world.systems.flash import read_offline_times, read_scores
from fedsim.world.systems.trace import Trace, read_trace, without_sites
from fedsim.world.uplink.updates import UploadSignature

log = logging.getLogger("fedsim")


@dataclass(frozen=True)
class Plan:
    """A run's checked settings, its data and clients, and the server's first state."""

    settings: Experiment
    data: Dataset
    population: Population
    fleet: Fleet
    variants: Variants
    first_state: PackedState
    values_read: dict[str, dict[str, str]]  # by each plug-in, hashed before any hook could change them
    forward_flops: dict[str, float]  # for one sample, by variant; empty unless energy is recorded
    model_bytes: int  # the traffic of one model

    @property
    def algorithm(self) -> Algorithm:
        """The run's method."""
        return self.settings.algorithm

    @cached_property
    def capabilities(self) -> Capabilities:
        """The optional parts of a round that this run has."""
        return Capabilities.of(self.settings)

    @cached_property
    def metrics(self) -> Metrics:
        """What evaluations report."""
        return Metrics(self.settings)

    @cached_property
    def aggregators(self) -> int:
        """How many aggregators share the average."""
        return shard_count(self.settings)

    @property
    def rows(self) -> Sequence[Rows]:
        """Each client's samples."""
        return self.population.rows

    @property
    def provenance(self) -> Provenance:
        """What the run's results follow from, to compare with a checkpoint's."""
        read = {PARTITION_HASH: self.population.fingerprint, TRACE_HASH: self.fleet.fingerprint}
        return Provenance.of(self.settings, self.data, read, self.values_read)

    @property
    def main_metric(self) -> MetricSpec:
        """The metric by which rounds and runs are compared."""
        return specs_of(self.metrics.reported)[0]

    def variant_of(self, client: int) -> Variant:
        """The width or architecture of this client's model."""
        return self.variants.of(self.fleet.rank(client))


@exits_as_failures()
def make_plan(settings: Experiment, load: Loader = load_dataset) -> Plan:
    """Loads and deals the data, tries the model and the method, and raises `BadInput` for what cannot work."""
    names = plugin_names(settings.as_tree())
    with plugins.running(names.values()):
        return _plan(settings, load, {key: plugins.values_read(name)[0] for key, name in names.items()})


def _plan(settings: Experiment, load: Loader, values_read: dict[str, dict[str, str]]) -> Plan:
    with reading_on_the_head():
        trace = read_trace(settings.world)
        offline_times, scores = read_offline_times(settings.world), read_scores(settings.world)
    require_clients(settings.track)
    require_possible(settings)
    require_possible_over_time(settings)
    with reading_on_the_head():
        settings, model_files = with_model_files(settings)
        data = load(settings.data, settings.seed, settings.algorithm.needs_proxy, settings.task)
    if settings.eval.keep_best and not data.validation:
        raise BadInput("eval.keep_best: it goes by validation images, and there are none. Set data.validation=0.1.")
    _require_possible_stop(settings, data)
    settings = _with_checked_distillation(settings, data)
    settings = with_client_count(settings, data)
    data = _with_server_samples(settings, without_held_out_sites(settings, data))
    with deterministic_torch(settings.changed("engine", device="cpu")):
        with _trying("The partition"):
            data = without_held_out_clients(settings, data)
        with reading_on_the_head():
            settings, data = with_models_tokenizer(settings, data, model_files)
            data = preprocessed(settings, data)
        settings = with_default_model(settings, data.spec)
        require_fitting_task(settings, data.spec)
        with _trying("The partition"):
            population = Population(settings, data)
        settings = _spelled_out(settings, len(population.rows) + settings.clients.held_out)
        require_room_for_outputs(settings, data)
        variants = Variants(settings)
        trace = without_sites(trace, data.held_out.positions) if data.held_out else trace
        _warn_of_untraced_clients(trace, len(population.rows))
        if files := [variant.recipe.weights for variant in variants.all if variant.recipe.weights]:
            with reading_on_the_head():
                data = replace(data, weights={file: read_weights(file) for file in files})
        data = with_base(settings, data, model_files)
        worker = Worker(settings, data, CPU)
        for variant in variants.all:
            try_model(worker.workspace, variant)
            if variant.is_slice and settings.algorithm.chooses_units:
                try_units(worker.workspace, variant)
        if worker.capabilities.finishes:
            require_within_reach(settings)
        fleet = Fleet(settings, trace, offline_times, scores)
        with _trying("A part of the world"):
            check_parts(setup_of(worker, fleet))
        with _trying("`init`"):
            first_state = _with_states_of_parts(worker, _first_state(worker))
            settings.algorithm.split(Round(0, worker.workspace))  # which refuses a cut that does not part the model
        if needs_signature(settings):
            with _trying("`client`"):
                tried = variants.all[-1 if settings.algorithm.chooses_units else 0]
                _check_upload(worker, Assignment(0, population.rows[0], tried.name), first_state)
        costed = variants.all if settings.records_energy else []
        forward_flops = {variant.name: _forward_flops(worker, variant, population.rows[0]) for variant in costed}
        first = Round(0, worker.workspace)
        model_bytes = size_of({"model": first.roles.travelling(first.first_weights())})
    return Plan(settings, data, population, fleet, variants, first_state, values_read, forward_flops, model_bytes)


def _require_possible_stop(settings: Experiment, data: Dataset) -> None:
    stop = settings.stop
    if stop.patience and not data.validation:
        raise BadInput("stop.patience: it goes by validation samples, and there are none. Set data.validation=0.1.")
    if stop.sim_seconds and (not settings.world.is_on or settings.algorithm.pools_data):
        raise BadInput("stop.sim_seconds: this run has no simulated clock. Set world.devices, or remove it.")
    if stop.target is not None:
        require_targets("stop.target", [stop.target], specs_of(Metrics(settings).reported)[:1])


def _forward_flops(worker: Worker, variant: Variant, rows: Rows) -> float:
    """The operations of running this variant on one sample."""
    client = worker.client(Assignment(0, rows[:2], variant.name), 1)
    weights = client.round.first_weights()
    with FlopCounter() as counter:
        client.loss(weights)
    return float(counter.flops) / client.samples


def _warn_of_untraced_clients(trace: Trace, count: int) -> None:
    untraced = next((client for client in range(count) if client not in trace), None)
    if trace and untraced is not None:
        log.warning(f"world.trace: clients without a row, such as {untraced}, follow the rest of `world`.")


def _check_upload(worker: Worker, assignment: Assignment, state: PackedState) -> None:
    """Refuses a method whose upload the parts of the world cannot work with."""
    client = worker.client(assignment, 1)

    def upload_of(client: Client, state: PackedState) -> tuple[Upload, UploadSignature]:
        transfer = worker.download(client, unpack_own(state), PartStates(state, CPU))
        upload = run_without_training(worker, transfer)
        return upload, UploadSignature.of(client, transfer.received, upload)

    for phase in phases_of(worker.settings, 1):
        if phase.all_clients:
            require_within_reach(worker.settings)
        upload, signature = upload_of(in_phase(client, phase.name), state)
        require_unguarded(worker.settings, phase.name, signature)
        client, own = after_phase(worker, client, unpack_own(state), phase, upload)
        state = pack(own) | groups_of_parts(state)
    require_fitting(worker.settings, upload_of(client, state)[1])
    require_no_bypass(worker, client, state)
    if worker.capabilities.finishes:
        with suppress(LookupError):  # of what the rounds would have left; then it is checked when it comes
            require_unguarded(worker.settings, FINISH, upload_of(in_phase(client, FINISH), state)[1])


def setup_of(worker: Worker, fleet: Fleet) -> Setup:
    """The run as the checks of the world's parts see it."""
    goes_offline = fleet.goes_offline or worker.settings.world.has_turnover
    return Setup(Round(0, worker.workspace), worker.capabilities.buffering is not None, goes_offline)


def _with_server_samples(settings: Experiment, data: Dataset) -> Dataset:
    """Sets aside the labelled samples that the parts ask for. They share them."""
    section, part = max(parts_of(settings).items(), key=lambda item: item[1].server_samples)
    if 2 * part.server_samples > len(data.train.labels):
        raise BadInput(
            f"{section}: {part.name} sets {part.server_samples:,} training samples aside, which is over half of the "
            f"{len(data.train.labels):,}. Ask for fewer."
        )
    return data.with_server_samples(part.server_samples, settings.seed) if part.server_samples else data


def _with_states_of_parts(worker: Worker, state: State) -> PackedState:
    """The method's first state, with what the parts' `init` hooks make."""
    states = PartStates({}, CPU)
    contexts = server_contexts(Round(0, worker.workspace), state, states)
    for section, part in parts_of(worker.settings).items():
        with in_hook(part, "init"):
            part.init(contexts[section])
    return pack(state) | groups_of_parts({}, states)


def _with_checked_distillation(settings: Experiment, data: Dataset) -> Experiment:
    """Turns off the additions that the method does not use, so that no record or table credits them."""
    algorithm, classes = settings.algorithm, len(data.spec.classes)
    unused = {key: Distill.model_fields[key].default for key in ADDITIONS if key not in algorithm.additions}
    settings = settings.changed("distill", **unused)
    distill = settings.distill
    prior = distill.prior if settings.task.targets == "class" else None  # for other tasks it is refused as such
    if prior and len(prior) != classes:
        raise BadInput(f"distill.prior: has {len(prior)} numbers. Give one for each of the {classes} classes.")
    if prior and "balance" in algorithm.additions and not distill.balance:
        raise BadInput("distill.prior: it is what balancing aims at. Set distill.balance=true, or remove it.")
    if distill.patience and algorithm.probes and not data.validation:
        raise BadInput("distill.patience: it goes by validation images, and there are none. Set data.validation=0.1.")
    return settings


def _first_state(worker: Worker) -> State:
    """Calls the `init` hook for each architecture. A group that they share is the first one's."""
    workspace, state = worker.workspace, State()
    for variant in workspace.variants.all:
        workspace.seed_torch(Purpose.INIT)
        round = Round(0, workspace, variant)
        own = {"model": round.first_weights()} if variant.is_slice else worker.algorithm.init(round)
        state = worker.to_server_names(own, variant) | state
    return dict(sorted(state.items(), key=lambda group: not group[0].startswith("model")))


def _spelled_out(settings: Experiment, count: int) -> Experiment:
    """The settings with the numbers of clients, epochs and scheduled rounds in place of their defaults."""
    cohort = build(Clients, settings.clients.model_dump() | {"count": count}, "clients").cohort
    settings = settings.changed("clients", count=count, per_round=cohort, fraction=None)
    for section in ("local", "distill"):
        if getattr(settings, section).epochs is None and getattr(settings, section).steps is None:
            settings = settings.changed(section, epochs=1)
    return settings.changed("local", schedule=settings.local.schedule.spanning(settings.rounds))


@contextmanager
def _trying(what: str) -> Iterator[None]:
    """Reports an error in the user's code with its traceback, and lets `BadInput` pass."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise WorkFailed(f"{what} failed:\n{users_traceback(error)}") from error
