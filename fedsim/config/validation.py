"""From a tree of plain values to an `Experiment`, or to one message about the first thing that is wrong."""

import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedsim.config.files import Tree
from fedsim.config.names import suggest
from fedsim.config.options import Choice, Options, alternatives
from fedsim.config.registry import KIND_AT, Kind
from fedsim.config.schema import Experiment
from fedsim.errors import BadInput

Section = TypeVar("Section", bound=BaseModel)


class UnknownKey(BadInput):
    """A key that its section does not have."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key  # dotted


def validate(tree: Tree) -> Experiment:
    """Checks a tree of settings and builds the `Experiment`. Raises `BadInput` for the first fault."""
    return build(Experiment, tree, "")


def choose(kind: Kind, section: object) -> Choice:
    """Builds the class that a section's `name` picks, with the section's other keys as its options."""
    values = _section(section, kind.key)
    name, choice = kind.find(values.get("name", kind.default))
    chosen = build(choice, values | {"name": name}, kind.key)
    if "name" not in values:  # so that a default can be told from the same choice by name
        chosen.model_fields_set.discard("name")
    return chosen


def build(schema: type[Section], section: object, key: str) -> Section:
    """Validates the section at the dotted `key` against a schema, and builds it with its inner sections."""
    values = _section(section, key)
    if schema.model_config.get("extra") == "forbid":
        for name in values:
            if name not in schema.model_fields:
                raise UnknownKey(_unknown_key(schema, key, name, values.get("name")), _dotted(key, name))
    for name, field in schema.model_fields.items():
        inner = _dotted(key, name)
        if inner in KIND_AT:
            values[name] = choose(KIND_AT[inner], values.get(name))
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Options):
            values[name] = build(field.annotation, values.get(name), inner)
        elif key == "track" and values.get(name) is not None and (sections := _sections_in(field.annotation)):
            values[name] = build(sections[0], {} if values[name] is True else values[name], inner)
    try:
        return schema(**values)
    except SystemExit as error:
        raise BadInput(f"{key}: {schema.__name__} calls sys.exit() when it is made. Raise a ValueError.") from error
    except ValidationError as error:
        raise BadInput(_describe(error, key)) from None


def _sections_in(annotation: object) -> list[type[Options]]:
    return [one for one in alternatives(annotation) if isinstance(one, type) and issubclass(one, Options)]


def _section(section: object, key: str) -> Tree:
    if section is None:
        return {}
    if not isinstance(section, Mapping):
        raise BadInput(f"{key}: should be a section of keys, not {reprlib.repr(section)}. Write {key}.KEY=VALUE.")
    return dict(section)


def _unknown_key(schema: type[BaseModel], key: str, name: str, choice: Any) -> str:
    known = [other for other in schema.model_fields if other != "name" or name.lower().startswith("n")]
    if ":" in name:
        mend = "Put a space after the colon."
    elif not key and name in ("base", "grid", "seeds", "select", "search"):
        mend = "It belongs in a sweep, which `fedsim sweep` runs."
    elif "." in name:
        mend = "In a file, write a dotted key as nested sections."
    elif owners := _choices_with(key, name):
        mend = f"Set {key}.name to {' or '.join(owners[:4])}, or remove it."
    elif homes := _sections_with(name):
        mend = f"Did you mean {' or '.join(homes)}?"
    else:
        mend = suggest(name, known) if known else "Remove it."
    owner = f"{choice} has no such option" if issubclass(schema, Choice) else "unknown key"
    return f"{_dotted(key, name)}: {owner}. {mend}"


def _choices_with(key: str, name: str) -> list[str]:
    choices = dict(map(KIND_AT[key].find, KIND_AT[key].names())) if key in KIND_AT else {}
    return [choice for choice, schema in choices.items() if name in schema.model_fields]


def _sections_with(name: str) -> list[str]:
    sections = {key: field.annotation for key, field in Experiment.model_fields.items()}
    homes = [f"'{key}.{name}'" for key, section in sections.items() if name in getattr(section, "model_fields", ())]
    return [] if name == "name" else homes


def _describe(error: ValidationError, key: str) -> str:
    first = error.errors()[0]
    if isinstance(inner := first.get("ctx", {}).get("error"), BadInput):
        return str(inner)
    # A union fails once for each of its alternatives.
    problems = [problem for problem in error.errors() if problem["loc"][:1] == first["loc"][:1]]
    causes = [problem["msg"].removeprefix("Value error, ").removeprefix("Input ") for problem in problems]
    cause = ", or ".join(dict.fromkeys(cause.partition(", unable to")[0] for cause in causes))
    if not first["loc"]:
        return f"{key}: {cause}."
    where = _dotted(key, str(first["loc"][0]))
    if first["type"] == "missing":
        return f"{where}: is needed. Give it a value."
    if "password" in cause:
        return f"{where}: {cause}."
    return f"{where}: {cause}; it is {reprlib.repr(first['input'])}."


def _dotted(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name
