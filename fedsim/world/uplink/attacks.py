"""Attacks on samples or updates, by a share of the clients. The built-in ones are in `fedsim/parts/attacks`."""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsim.config.options import option
from fedsim.config.schema import Experiment, Local
from fedsim.data.source import Array, Labels, Rows
from fedsim.format1 import Purpose
from fedsim.seeding import derive_rng
from fedsim.tasks.inputs import Inputs, Targets
from fedsim.training.tensors import Tensors
from fedsim.world.contexts import ClientContext, ServerContext
from fedsim.world.parts import Part, overrides


@dataclass(frozen=True)
class Samples:
    """Inputs and targets, as arrays with a row for each sample.

    Images are bytes of shape images x height x width x channels. Other inputs are as the model takes them, and several
    are the fields of a structured array.
    """

    inputs: Array
    targets: Labels
    triggers: Rows | None = None  # for each image, which of the attack's `patterns` is laid over it after augmentation
    kind: Targets = "class"  # of the targets, as `Task.targets` says


class Attack(Part):
    """What the attackers do. By default, nothing."""

    share: float = option(0.2, "of the clients, the same in every round", ge=0, le=1)

    @property
    def changes_updates(self) -> bool:
        """Whether `forge` and `collude` are to be called."""
        return overrides(self, "forge", "collude")

    def rank_of(self, context: ClientContext) -> int:
        """The attacker's number, as `poisoned` gets it, for use in the other hooks."""
        rank = Attackers(context.round.settings).rank(context.client.id)
        if rank is None:
            raise ValueError(f"client {context.client.id} is not an attacker")
        return rank

    def poisoned(self, samples: Samples, rank: int, inputs: Inputs, rng: np.random.Generator) -> Samples:
        """An attacker's training samples, as many as it had. `rank` numbers the attackers from 0."""
        return samples

    def patterns(self, shape: tuple[int, ...]) -> NDArray[np.int16]:
        """Pixels to lay over an image of this shape, with -1 where it shows. The first pattern changes nothing."""
        return np.full((1, *shape), -1, np.int16)

    def local(self, local: Local, context: ClientContext) -> Local:
        """The settings under which an attacker trains, from those of an honest client."""
        return local

    def forge(self, update: Tensors, context: ClientContext) -> Tensors:
        """The update that an attacker sends in place of its own."""
        return update

    def collude(self, own: Tensor, honest: Tensor, context: ServerContext) -> Tensor:
        """The updates that a round's attackers send, once they have seen the honest ones. Each row is one update."""
        return own

    def success_test(self, test: Samples, inputs: Inputs) -> Samples:
        """Inputs made of some test samples, with the targets that the attack aims at. They give `attack_success`."""
        raise NotImplementedError


class Attackers:
    """Tells which clients attack.

    They are exactly the share, and need no list: they are the first few of a permutation that is a line modulo the
    count.
    """

    def __init__(self, settings: Experiment) -> None:
        self.attack = settings.attack if isinstance(settings.attack, Attack) else None  # `none` has no share
        self._population = settings.clients.population
        self.count = round(self.attack.share * self._population) if self.attack else 0
        # Near the golden section, so that attackers are spread over the ids, by which levels and groups are dealt.
        self._slope = next(n for n in count(int(0.618 * self._population)) if math.gcd(n, self._population) == 1)
        self._offset = int(derive_rng(settings.seed, Purpose.ATTACKERS).integers(self._population)) if self.count else 0

    def rank(self, client: int) -> int | None:
        """Its number among the attackers, if it is one."""
        rank = (self._slope * client + self._offset) % self._population
        return rank if rank < self.count else None


def colludes(settings: Experiment) -> bool:
    """Whether the attackers see the honest updates."""
    attack = Attackers(settings).attack
    return attack is not None and attack.changes_updates and overrides(attack, "collude")
