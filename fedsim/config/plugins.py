"""The user's own code, named as `path/to/file.py:Thing` or `package.module:Thing`."""

import hashlib
import importlib
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fedsim.config.fingerprints import READING_THE_PROCESS, Fingerprint, is_certain
from fedsim.config.names import suggest
from fedsim.config.options import Choice
from fedsim.errors import BadInput

_loaded_files: dict[Path, tuple[str, ModuleType]] = {}
_handed_over: dict[str, Any] = {}
_imported_with: dict[str, set[str]] = {}
# From a variable's name and its hash after a run, to its hash before, if it had one.
_left_by_runs: dict[tuple[str, str], str | None] = {}


def is_reference(name: str) -> bool:
    """Whether a name refers to a plug-in, and not to an entry of the registry."""
    return ":" in name or name.endswith(".py")


def is_built_in(choice: Choice) -> bool:
    """Whether the choice is one of fedsim's own, and not a plug-in."""
    return not is_reference(choice.name) and type(choice).__module__.startswith("fedsim.")


def is_users_hook(hook: object) -> bool:
    """Whether a plug-in defines this method, and does not inherit it from fedsim."""
    return not hook.__module__.startswith("fedsim.")


def is_data_reference(source: str) -> bool:
    """Whether a data source names a plug-in. Stricter than `is_reference`, since a path may have a colon too."""
    return bool(re.fullmatch(r"(.+\.py|\w[\w.]+):\w+", source))


def reference_to(thing: Any, taken: dict[str, object]) -> str:
    """A name for a class, function or module that a program hands over, and that may have no file.

    `taken` has the names that the same experiment has used so far, and gains this one.
    """
    named = thing if hasattr(thing, "__name__") else type(thing)
    name = re.sub(r"\W", "", named.__name__)
    importable = getattr(sys.modules.get(named.__module__), name, None) is thing
    if named is not thing or thing.__name__ == "<lambda>":  # others may have the same name
        name += "_" + _digest(thing)[:6]
    reference = f"{named.__module__ if importable else '__main__'}:{name}"
    if not importable and _may_have_twins(thing):
        parts = _as_before_runs(Fingerprint(thing, _is_users))
        certain = {part: hash for part, hash in parts.items() if is_certain(part)}
        reference += "__" + hashlib.sha256(repr(certain).encode()).hexdigest()[:6]
    while taken.setdefault(reference, thing) is not thing:
        reference += "_"
    if is_handed_over(reference):
        _handed_over[reference] = thing
    return reference


def short_name(reference: str) -> str:
    """A plug-in's name without its file or module, and without the hash that `reference_to` may have added."""
    return re.sub(r"(__[0-9a-f]{6})_*$", "", reference.rpartition(":")[2])


def _may_have_twins(thing: Any) -> bool:
    """Whether the same code under the same name may stand for something else, through other arguments."""
    if not isinstance(thing, type):
        return True
    methods = (method for method in vars(thing).values() if isinstance(method, FunctionType))
    own = (method for method in methods if method.__globals__.get("__name__") == thing.__module__)
    return any(set(method.__code__.co_freevars) - {"__class__"} for method in own)


def file_of(reference: str) -> str | None:
    """The path in `path/to/file.py:Thing`, or None for any other name."""
    place = reference.rpartition(":")[0]
    return place if place.endswith(".py") else None


def load(reference: str) -> object:
    """The object that a reference names, after importing its module or running its file."""
    if reference in _handed_over:
        return _handed_over[reference]
    module = _module_of(reference)
    attribute = reference.rpartition(":")[2]
    if not hasattr(module, attribute):
        if module.__name__ == "__main__":
            raise BadInput(
                f"{attribute} was defined in a notebook or script. Go on from there, or name a file that has it."
            )
        defined = [name for name, thing in vars(module).items() if getattr(thing, "__module__", "") == module.__name__]
        mend = suggest(attribute, defined) if defined else "Define it there."
        raise BadInput(f"{reference.rpartition(':')[0]} has no '{attribute}'. {mend}")
    return getattr(module, attribute)


def user_modules(reference: str) -> list[ModuleType]:
    """The plug-in's module and the uninstalled ones that it uses: the code that other machines lack."""
    found: dict[str, ModuleType] = {}
    waiting = [_module_of(reference)]
    while waiting:
        module = waiting.pop()
        if module.__name__ not in found and _is_users(module):
            found[module.__name__] = module
            waiting += _modules_used_by(module)
    return list(found.values())


def fingerprint(reference: str) -> str:
    """A hash of the plug-in's code. Moving the plug-in's files does not change the hash."""
    if is_handed_over(reference):
        return _digest(load(reference))
    files = {getattr(module, "__file__", None) for module in (_module_of(reference), *user_modules(reference))}
    return hashlib.sha256("".join(sorted(_hash(Path(file)) for file in files if file)).encode()).hexdigest()


def is_handed_over(reference: str) -> bool:
    """Whether the plug-in was passed as an object by a notebook or a script, and so has no file of its own."""
    return reference.startswith("__main__:")


def values_read(reference: str) -> tuple[dict[str, str], set[str]]:
    """A hash of each value that the plug-in reads, by name, and the names of those that cannot be hashed."""
    found = Fingerprint(load(reference), _is_users, with_code=is_handed_over(reference))
    unknown = found.unknown if is_handed_over(reference) else found.unknown & READING_THE_PROCESS
    return _as_before_runs(found), unknown


@contextmanager
def running(references: Collection[str]) -> Iterator[None]:
    """Records what plug-ins do to their own variables within the block, so that it is not taken for an edit.

    A plug-in may append to a log of its own, for example.
    """
    things = [(load(reference), is_handed_over(reference)) for reference in references]
    before = [_as_before_runs(Fingerprint(thing, _is_users, with_code=code)) for thing, code in things]
    try:
        yield
    finally:
        for (thing, code), earlier in zip(things, before, strict=True):
            now = Fingerprint(thing, _is_users, with_code=code).parts
            _left_by_runs.update(
                {(name, new): earlier.get(name) for name, new in now.items() if new != earlier.get(name)}
            )


def _as_before_runs(found: Fingerprint) -> dict[str, str]:
    parts = {name: _left_by_runs.get((name, hash), hash) for name, hash in found.parts.items()}
    return {name: hash for name, hash in parts.items() if hash}


def _digest(thing: Any) -> str:
    layers = repr(thing) if hasattr(type(thing), "named_modules") else None
    return hashlib.sha256(repr((_behaviour(thing), layers)).encode()).hexdigest()


def _behaviour(thing: Any) -> object:
    """The compiled code of a function, or of a class's own methods, in a form that can be hashed.

    Files will not do: a notebook has none, and a script's holds its settings too.
    """
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_names, [_behaviour(constant) for constant in thing.co_consts]
    if isinstance(thing, FunctionType):
        return _behaviour(thing.__code__)
    if isinstance(thing, frozenset):
        return sorted(map(repr, thing))
    if not callable(thing):
        return repr(thing)
    kinds = (thing if isinstance(thing, type) else type(thing)).__mro__
    own = [kind for kind in kinds if kind.__module__.partition(".")[0] not in ("fedsim", "pydantic", "torch")]
    return [_behaviour(method) for kind in own for method in vars(kind).values() if isinstance(method, FunctionType)]


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _modules_used_by(module: ModuleType) -> Iterable[ModuleType]:
    names = set(_imported_with.get(module.__name__, ()))
    for thing in list(vars(module).values()):
        name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
        if isinstance(name, str):
            names.add(name)
    return [sys.modules[name] for name in names if name in sys.modules]


def _is_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file or module.__name__.partition(".")[0] in ("fedsim", "__main__") or not Path(file).is_file():
        return False
    return file.endswith(".py") and not _is_installed(file)


@cache
def _is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(Path(file).is_relative_to(folder) for folder in folders)


def _module_of(reference: str) -> ModuleType:
    place, _, attribute = reference.rpartition(":")
    if not place or not attribute.isidentifier():
        raise BadInput(f"'{reference}' should be written path/to/file.py:Thing or package.module:Thing.")
    file = Path(place) if file_of(reference) else None
    if file and not file.is_file():
        raise BadInput(f"there is no file {file}. Paths in a file are relative to that file.")
    if file and file in _loaded_files and _loaded_files[file][0] == _hash(file):
        return _loaded_files[file][1]
    folder = str(file.parent if file else Path.cwd())
    sys.path.append(folder)
    before = set(sys.modules)
    try:
        module = _run_file(file) if file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        where = f"{place}, line {frames[-1].lineno}" if frames else place
        raise BadInput(f"cannot import {where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    # `from helpers import RATE` leaves no trace of its module in the plug-in's namespace.
    _imported_with.setdefault(module.__name__, set()).update(set(sys.modules) - before)
    return module


def _run_file(file: Path) -> ModuleType:
    content = _hash(file)
    stem = re.sub(r"\W", "_", file.stem)
    module = ModuleType(f"{stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    # Not through importlib, whose bytecode cache misses an edit of the same size within one second.
    code = compile(file.read_bytes(), file, "exec")
    _require_own_neighbours(file, code)
    exec(code, vars(module))
    _loaded_files[file] = content, module
    return module


def _require_own_neighbours(file: Path, code: CodeType) -> None:
    """Refuses a plug-in whose helper file has the name of a different module that is already imported.

    Python keeps one module of each name, so the plug-in would silently get the other one.
    """
    for name in set(code.co_names) & sys.modules.keys():
        own = file.with_name(f"{name}.py")
        loaded = sys.modules[name]
        if own.is_file() and _is_users(loaded) and _hash(own) != _hash(Path(str(loaded.__file__))):
            raise ImportError(f"{own} has the name of {loaded.__file__}, which is already in use. Rename one.")
