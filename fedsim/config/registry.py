"""From a name in the settings to its class. Modules load on demand, so a run imports only what it uses."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module

from fedsim.config import outlines, plugins
from fedsim.config.files import Tree, flatten
from fedsim.config.names import match, suggest
from fedsim.config.options import Choice
from fedsim.errors import BadInput


@dataclass(frozen=True)
class Kind:
    """A kind of choice, such as algorithms or models: its place in the settings, and the classes to choose from."""

    key: str  # where it stands in the settings
    default: str
    catalogue: str  # a mapping from names to the import paths of classes
    base: str | None = None  # of its plug-ins, if it takes any
    adapter: str | None = None  # stands in for a plug-in that is some other callable

    def names(self) -> list[str]:
        """The built-in names, aliases included."""
        return list(self._entries())

    def find(self, typed: object) -> tuple[str, type[Choice]]:
        """Looks up a name or a plug-in. Returns the name as `config.yaml` spells it, and the class."""
        if not isinstance(typed, str):
            raise BadInput(f"{self.key}.name: should be a name, not {typed!r}. {suggest('', self.names())}")
        if self.base and plugins.is_reference(typed):
            return typed, outlines.Unchecked if outlines.are_in_use() else self._plug_in(
                typed, pkgutil.resolve_name(self.base)
            )
        name = match(typed, self.names())
        if name is None:
            raise BadInput(f"{self.key}.name: '{typed}' is not known. {suggest(typed, self.names())}")
        name = self.first_name(name)
        if outlines.are_in_use():
            return name, outlines.outline(self.key, name)
        return name, pkgutil.resolve_name(self._entries()[name])

    def first_name(self, name: str) -> str:
        """The first name of this name's class. An alias is spelled so, and runs under either then compare equal."""
        entries = self._entries()
        return next(first for first, place in entries.items() if place == entries[name])

    def _entries(self) -> Mapping[str, str]:
        entries: Mapping[str, str] = pkgutil.resolve_name(self.catalogue)
        return entries

    def _plug_in(self, reference: str, base: type[Choice]) -> type[Choice]:
        try:
            thing = plugins.load(reference)
        except BadInput as error:
            raise BadInput(f"{self.key}.name: {error}") from error
        if isinstance(thing, type) and issubclass(thing, base):
            return thing
        if not (self.adapter and callable(thing)) or (isinstance(thing, type) and issubclass(thing, Choice)):
            raise BadInput(f"{self.key}.name: {reference} should be a subclass of fedsim.{base.__name__}.")
        adapter: type[Choice] = pkgutil.resolve_name(self.adapter)
        return adapter


KINDS = {
    "algorithms": Kind("algorithm", "fedavg", "fedsim.algorithms:ALGORITHMS", "fedsim:Algorithm"),
    "tasks": Kind("task", "classification", "fedsim.tasks:TASKS", "fedsim:Task"),
    "models": Kind("model", "mlp", "fedsim.models:MODELS", "fedsim:Model", "fedsim.models.adapter:ModuleAdapter"),
    "partitions": Kind("partition", "iid", "fedsim.data:PARTITIONS", "fedsim:Partition"),
    "schedules": Kind("local.schedule", "constant", "fedsim.training:SCHEDULES", "fedsim:Schedule"),
    "selections": Kind("selection", "uniform", "fedsim.parts.selection:SELECTIONS", "fedsim:Selection"),
    "compressions": Kind("compression", "none", "fedsim.parts.compression:COMPRESSIONS", "fedsim:Compression"),
    "privacy": Kind("privacy", "none", "fedsim.parts.privacy:MECHANISMS", "fedsim:Privacy"),
    "attacks": Kind("attack", "none", "fedsim.parts.attacks:ATTACKS", "fedsim:Attack"),
    "defences": Kind("defence", "none", "fedsim.parts.defences:DEFENCES", "fedsim:Defence"),
}
KIND_AT = {kind.key: kind for kind in KINDS.values()}
METRICS = Kind("eval.metrics", "accuracy", "fedsim.tasks:METRICS", "fedsim:Metric")  # that setting is a list of names


def names_a_choice(key: str) -> bool:
    """Whether the setting at this dotted key picks a class, as `algorithm` and `model.name` do."""
    return key.removesuffix(".name") in KIND_AT or (key.startswith("model.mix.") and key.endswith(".name"))


def named_data() -> Mapping[str, str]:
    """The data sets known by name, each with its description."""
    named: Mapping[str, str] = import_module("fedsim.data.named").NAMED
    return named


def plugin_names(settings: Tree) -> dict[str, str]:
    """The plug-ins that the settings name, by dotted key."""
    choices = {key: name for key, name in flatten(settings).items() if names_a_choice(key)}
    listed = (settings.get("eval") or {}).get("metrics") or ()
    choices |= {f"{METRICS.key}.{at}": name for at, name in enumerate([listed] if isinstance(listed, str) else listed)}
    return {key: name for key, name in choices.items() if plugins.is_reference(name)}
