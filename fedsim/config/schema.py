"""The settings of an experiment. The options of a named choice live with the class that reads them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, SerializeAsAny, field_validator, model_validator

from fedsim.config.components import (
    Algorithm,
    Compression,
    Defence,
    Model,
    Part,
    Partition,
    Privacy,
    Schedule,
    Selection,
    Task,
)
from fedsim.config.data import Data as Data
from fedsim.config.options import Choice, Options, option
from fedsim.config.registry import METRICS
from fedsim.config.skew import Skew
from fedsim.config.tracking import Track
from fedsim.config.world import Buffering, World

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
OptimizerName = Literal["sgd", "adam", "adamw"]

# Keys that say one thing in two ways: an override of either drops the other.
RIVAL_KEYS = {
    "clients": ("per_round", "fraction"),
    "local": ("epochs", "steps"),
    "distill": ("epochs", "steps"),
    "model.lora": ("rank", "ranks"),
}


class Clients(Options):
    """The `clients` section: how many there are, and how many take part in a round."""

    count: Annotated[int, Field(ge=1, le=10**12)] | Auto = option("auto", "the data's own clients, or else 10")
    per_round: int | None = option(None, "clients drawn each round; by default all", ge=1)
    fraction: float | None = option(None, "the share drawn each round, in place of per_round", gt=0, le=1)
    weighting: Literal["samples", "equal"] = option(
        "samples", "a client's weight in the mean, unless the method sets it"
    )
    samples_arrive_over: int | None = option(
        None, "a client's samples arrive evenly over this many rounds; null is all at once", ge=1, le=10**7
    )
    held_out_share: float = option(0.0, "this share of them never trains, and is evaluated apart", ge=0, lt=1)
    held_out_site: str | None = option(
        None, "the same for one client of a natural partition, by its name", min_length=1, coerce_numbers_to_str=True
    )

    @property
    def held_out(self) -> int:
        """The number of clients that never train. Their ids follow those of the population."""
        return 1 if self.held_out_site else round(self.held_out_share * self._total)

    @property
    def population(self) -> int:
        """The number of clients that can train."""
        return max(self._total - self.held_out, 1)

    @property
    def _total(self) -> int:
        return 10 if self.count == "auto" else self.count

    @property
    def cohort(self) -> int:
        """The number of clients that a round wants."""
        return self.per_round or max(1, round(self.population * (self.fraction or 1)))

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.per_round and self.fraction:
            raise ValueError("give per_round or fraction, not both")
        if self.held_out_share and self.held_out_site:
            raise ValueError("give held_out_share or held_out_site, not both")
        if self.count != "auto" and self.held_out and (self.per_round or 1) > self.count - self.held_out:
            raise ValueError(
                f"{self.held_out} of the {self.count} clients are held out, which leaves fewer than the "
                f"{self.per_round or 1} of a round; lower per_round, or hold out fewer"
            )
        if self.count != "auto" and self.cohort > self.count:
            raise ValueError(f"per_round is {self.cohort} but count is only {self.count}; lower per_round")
        if self.cohort > 1_000_000:
            raise ValueError(f"{self.cohort:,} clients a round is past the limit of 1,000,000; lower per_round")
        return self


class OptimizerSettings(Options):
    """The optimiser and the length of training: what `local` and `distill` have in common."""

    epochs: int | None = option(None, "passes over the data; 1 unless steps is given", ge=0, le=100_000)
    steps: int | None = option(None, "batches, in place of epochs", ge=0, le=10**8)
    batch_size: int = option(64, "samples in a batch", ge=1, le=10**7)
    optimizer: OptimizerName = option("sgd", "starts anew each round")
    lr: float = option(0.01, "the learning rate", gt=0, le=1e30)
    momentum: float = option(0.0, "SGD's momentum", ge=0, lt=1)
    weight_decay: float = option(
        0.0, "L2 penalty, added to the gradient; adamw decays the weights apart", ge=0, le=1e30
    )
    clip: float | None = option(None, "the largest norm of the gradient", gt=0)

    def step_count(self, samples: int) -> int:
        """The number of batches that training on so many samples takes."""
        if self.steps is not None:
            return self.steps
        return (1 if self.epochs is None else self.epochs) * -(-samples // self.batch_size)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give epochs or steps, not both")
        return self


class Local(OptimizerSettings):
    """The `local` section: how a client trains."""

    epochs: int | None = option(None, "passes over the client's data; 1 unless steps is given", ge=1, le=100_000)
    steps: int | None = option(None, "batches, in place of epochs", ge=1, le=10**8)
    micro_batch: int | None = option(None, "samples in one pass; a batch's gradient is accumulated from these", ge=1)
    augment: bool = option(False, "random crops (4 pixels of padding) and horizontal flips")
    schedule: SerializeAsAny[Schedule] = option(None, "how the rate changes over rounds; constant by default")

    @property
    def samples_at_once(self) -> int:
        """The most samples that pass through the model together."""
        return min(self.micro_batch or self.batch_size, self.batch_size)


class Distill(OptimizerSettings):
    """The `distill` section: how the server's student trains."""

    batch_size: int = option(128, "samples in a batch", ge=1, le=10**7)
    lr: float = option(0.01, "the learning rate, with cosine decay within each round", gt=0, le=1e30)
    momentum: float = option(0.9, "SGD's momentum", ge=0, lt=1)
    clip: float | None = option(5.0, "the largest norm of the gradient", gt=0)
    samples: int = option(10_000, "proxy images drawn each round, or all if there are fewer", ge=1)
    temperature: float = option(3.0, "softens the predictions", gt=0, le=1e6)
    ensemble: Literal["probabilities", "logits"] = option("probabilities", "what is averaged over the teachers")
    batchnorm: Literal["train", "eval"] = option("train", "the student's mode; train moves its running statistics")
    teachers: int | None = option(None, "at most this many of the cohort teach, drawn anew each round", ge=1)
    teacher_weights: Literal["equal", "samples"] = option("equal", "each teacher's say in the logit loss")
    balance: bool = option(False, "divide the ensemble's probabilities by their mean over the round's proxy")
    prior: tuple[Annotated[float, Field(gt=0)], ...] | None = option(
        None, "how common each class is, for balance and prior-correction; by default all equally", min_length=2
    )
    patience: int | None = option(
        None, "stop after this many steps with no gain on validation, and keep the best", ge=1
    )
    validate_every: int = option(100, "steps between those validations; the last step is always validated", ge=1)


# The keys of `distill` that are fedsim's own additions to the papers' methods. Reports name a method by them.
ADDITIONS = ("teacher_weights", "balance", "prior")


class Eval(Options):
    """The `eval` section: what is evaluated, and when."""

    every: int = option(1, "rounds between evaluations; the last round is always evaluated", ge=1)
    metrics: tuple[str, ...] = option((), "further metrics, beside the task's own: names or plug-ins")
    before_distillation: bool = option(True, "also evaluate the plain average, where a method refines it")
    clients: int = option(100, "at most this many clients are evaluated one by one, the same in each round", ge=1)
    per_client: bool | Auto = option("auto", "evaluate on each client's own test split; auto for personal methods")
    client_samples: int = option(200, "the size of that split, where it is drawn from the test images", ge=1, le=10**6)
    keep_best: bool = option(False, "also save the model of the round with the best main metric on validation")
    ensemble: bool = option(False, "also evaluate the teachers' mean prediction")
    distillation: bool = option(False, "also record the ensemble's accuracy and class shares, and gradient shares")

    _chosen_metrics: tuple[Choice, ...] = PrivateAttr(())

    @field_validator("metrics", mode="before")
    @classmethod
    def _listed(cls, metrics: object) -> object:
        return [metrics] if isinstance(metrics, str) else metrics or ()

    @model_validator(mode="after")
    def _choose_metrics(self) -> Self:
        self._chosen_metrics = tuple(metric(name=name) for name, metric in map(METRICS.find, self.metrics))
        return self

    @property
    def chosen_metrics(self) -> tuple[Choice, ...]:
        """The objects that `metrics` names. They travel with the settings, since a worker may lack a plug-in's file."""
        return self._chosen_metrics

    @property
    def of_ensemble(self) -> bool:
        """Whether the teachers' joint prediction is evaluated."""
        return self.ensemble or self.distillation


class Stop(Options):
    """The `stop` section: what ends a run before its last round."""

    patience: int | None = option(None, "this many rounds without a better main metric on validation", ge=1)
    target: float | None = option(None, "the main metric reaches this on the test samples")
    sim_seconds: float | None = option(None, "the simulated clock reaches this", gt=0)


class Engine(Options):
    """The `engine` section: where and how the work runs."""

    backend: Literal["ray", "inline"] = option("ray", "inline runs everything in this process")
    address: str | None = option(None, "a running Ray cluster to join; by default a private one starts", min_length=1)
    trainers: Annotated[int, Field(ge=1, le=10_000)] | Auto = option("auto", "trainer actors; auto fills the cluster")
    trainers_per_gpu: Annotated[int, Field(ge=1, le=64)] | Auto = option("auto", "auto goes by the model's memory")
    aggregators: int = option(1, "aggregator actors; each averages some of the tensors", ge=1, le=256)
    device: Literal["auto", "cpu", "cuda"] = option("auto", "auto takes GPUs where there are any")
    precision: Literal["fp32", "bf16"] = option("fp32", "bf16 autocasts forward passes; weights stay in fp32")
    threads: int = option(1, "torch threads in each actor", ge=1, le=256)
    deterministic: bool = option(True, "deterministic GPU kernels; false is faster and does not repeat")
    block: Count | Auto = option("auto", "clients in one task and one partial sum")
    stack: Count | Auto = option("auto", "clients of a block that train at once; 1 is one by one")
    dense: bool | Auto = option(
        "auto", "hand-derived CPU steps for an MLP or bag; auto if stack is auto and they apply"
    )
    compile: bool = option(False, "torch.compile for full batches trained one by one")
    checkpoint_every: int = option(1, "rounds between checkpoints", ge=1)
    teacher_memory_mb: int = option(2048, "teachers' outputs beyond this go to a temporary file", ge=0)
    retries: int = option(3, "how often one piece of work is done again after an actor dies", ge=0, le=1000)
    start_timeout: float = option(600.0, "seconds that work may wait for an actor to start", gt=0)
    task_timeout: float = option(21_600.0, "seconds after which a silent actor counts as dead", gt=0)
    wait_for_nodes: float = option(0.0, "seconds to give an autoscaler before a request is refused", ge=0)


# The engine's keys that change the arithmetic, and so may not change when a run resumes.
ARITHMETIC_KEYS = ("device", "precision", "threads", "deterministic", "block", "stack", "dense", "compile")


class Experiment(Options):
    """All the settings of one run."""

    seed: int = option(0, "every random draw derives from it", ge=0, lt=2**63)
    rounds: int = option(10, "rounds of communication", ge=1, le=10**7)
    algorithm: SerializeAsAny[Algorithm]
    task: SerializeAsAny[Task]
    data: Data = Field(default_factory=Data)
    clients: Clients = Field(default_factory=Clients)
    partition: SerializeAsAny[Partition]
    skew: Skew = Field(default_factory=Skew)
    model: SerializeAsAny[Model]
    local: Local
    distill: Distill = Field(default_factory=Distill)
    world: World = Field(default_factory=World)
    asynchrony: Buffering = Field(default_factory=Buffering)
    selection: SerializeAsAny[Selection]
    compression: SerializeAsAny[Compression]
    privacy: SerializeAsAny[Privacy]
    attack: SerializeAsAny[Part]
    defence: SerializeAsAny[Defence]
    eval: Eval = Field(default_factory=Eval)
    stop: Stop = Field(default_factory=Stop)
    track: Track = Field(default_factory=Track)
    engine: Engine = Field(default_factory=Engine)

    @property
    def edge_servers(self) -> int:
        """How many edge servers have clients."""
        return min(self.world.edge_servers, self.clients.population)

    @property
    def records_energy(self) -> bool:
        """Whether the clients' joules are recorded. A method that pools the data has no devices to spend them."""
        return self.world.energy and not self.algorithm.pools_data

    def evaluates(self, round: int) -> bool:
        """Whether this round is evaluated."""
        return round % self.eval.every == 0 or round == self.rounds

    def changed(self, section: str, **values: Any) -> Self:
        """A copy with these values in one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def as_tree(self) -> dict[str, Any]:
        """The settings as plain values, as `config.yaml` holds them."""
        return self.model_dump(mode="json")


# Copies of released methods import this name.
Descent = OptimizerSettings
