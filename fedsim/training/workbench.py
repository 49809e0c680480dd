"""One process's modules and images, made once and reused by every task."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from fedsim.config.schema import Experiment
from fedsim.data.batches import DeviceImages
from fedsim.data.dataset import Dataset
from fedsim.data.source import Labels
from fedsim.data.storage import Stored
from fedsim.models.building import build_module
from fedsim.models.variants import Variant, Variants
from fedsim.seeding import derive_seed
from fedsim.training.tensors import Tensors

if TYPE_CHECKING:
    from fedsim.training.algorithm import Algorithm


class Workbench:
    """Where a method takes a variant, the default is the first: the only model, or the widest level."""

    def __init__(self, settings: Experiment, data: Dataset, device: torch.device) -> None:
        self.settings, self.inputs, self.device = settings, data.inputs, device
        self.variants = Variants(settings)
        self._modules: dict[tuple[str, Variant], nn.Module] = {}
        self._channels_last = all(variant.recipe.channels_last for variant in self.variants.all)
        self._weights_files, self._parameters = data.weights, dict[Variant, frozenset[str]]()
        self.train = self.placed(data.train.images, data.train.labels)
        self.test = self.placed(data.test.images, data.test.labels)
        self.validation = self.placed(data.validation.images, data.validation.labels) if data.validation else None
        self.proxy = None if data.proxy is None else self.placed(data.proxy, None)

    def placed(self, images: Stored, labels: Labels | None) -> DeviceImages:
        return DeviceImages(images, labels, self.inputs, self.device, self._channels_last)

    def build(self, variant: Variant | None = None, draw: int = 0) -> nn.Module:
        """A new module with the run's initial weights, or another draw of them. They are drawn on the CPU."""
        variant, purpose = variant or self.variants.all[0], f"initial weights {draw or ''}".strip()
        place = [self.variants.all.index(variant)] if variant != self.variants.all[0] else []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.settings.seed, purpose, *place))
            module = build_module(variant, self.inputs.shape, len(self.inputs.classes), self._weights_files)
            module = cast("Algorithm", self.settings.algorithm).network(
                module, variant.width / self.variants.all[0].width
            )
        if self._channels_last:
            module = module.to(memory_format=torch.channels_last)
        return module.to(self.device)

    def module(self, use: str, variant: Variant | None = None) -> nn.Module:
        key = use, variant or self.variants.all[0]
        if key not in self._modules:
            self._modules[key] = self.build(variant)
        return self._modules[key]

    def blueprint(self, variant: Variant | None = None) -> nn.Module:
        """It keeps the initial weights, so nothing may run or change it."""
        return self.module("blueprint", variant)

    def first_weights(self, variant: Variant) -> Tensors:
        """Not a copy."""
        return self.blueprint(variant).state_dict()

    def parameter_names(self, variant: Variant) -> frozenset[str]:
        if variant not in self._parameters:
            named = self.blueprint(variant).named_parameters(remove_duplicate=False)
            self._parameters[variant] = frozenset(name for name, _ in named)
        return self._parameters[variant]

    def load(self, weights: Tensors, use: str, variant: Variant | None = None) -> nn.Module:
        """The module kept for `use`, holding these weights until the next call for that use."""
        module = self.module(use, variant)
        own = module.state_dict()
        if own.keys() != weights.keys():
            raise KeyError(f"the weights do not fit the model; they differ in {sorted(own.keys() ^ weights.keys())}")
        with torch.no_grad():
            for name, tensor in own.items():
                tensor.copy_(weights[name])
        return module

    def seed_torch(self, purpose: str, *place: int) -> None:
        """Dropout and the like draw from torch's own generator, so each piece of work seeds it first."""
        seed = derive_seed(self.settings.seed, purpose, *place)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.settings.engine.precision == "fp32":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.inference_mode(), self.autocast():
            yield

    @property
    def inference_batch(self) -> int:
        # On a CPU, small enough for the feature maps to stay in cache.
        return 1024 if self.device.type == "cuda" else 128
