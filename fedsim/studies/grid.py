"""Reading a sweep's file, and expanding its grid into cells. A cell is one run of the grid."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from fedsim.config.files import Tree, flatten, read_tree
from fedsim.config.loading import load_config, nested, overlay, parse_overrides, resolve_paths
from fedsim.config.names import suggest
from fedsim.config.options import option
from fedsim.config.registry import KIND_AT
from fedsim.config.schema import Experiment, Stop
from fedsim.config.spreadsheets import read_csv
from fedsim.config.validation import UnknownKey, build, validate
from fedsim.errors import BadInput
from fedsim.records.outputs.metric_specs import MetricSpec, require_targets, specs_of
from fedsim.studies.report.metrics import require_known_measures
from fedsim.studies.report.published import PaperRow
from fedsim.studies.report_settings import ReportSettings
from fedsim.studies.tuning_settings import Search, Select
from fedsim.tasks.scores import Metrics

MAX_CELLS = 10_000
_KEYS = ("base", "grid", "seeds", "select", "search", "report", "reuse")
_OVERRIDABLE = _KEYS[2:]
_MAX_NAME_BYTES = 150

Grid = dict[str, list[Tree]]  # for each key, what each of its values lays over the base


class ReportOptions(ReportSettings):
    """The `report` section of a sweep's file."""

    paper: str | None = option(None, "a CSV file with a paper's figures, to show under ours")


@dataclass(frozen=True)
class Cell:
    """One run of a sweep's grid."""

    name: str  # of its folder
    settings: Experiment
    declared: tuple[Tree, ...]  # its settings before overrides, which can merge several cells into one
    metrics: tuple[MetricSpec, ...]  # the first is the main one
    given: Tree  # what `settings` was built from

    def changed(self, values: Mapping[str, Any], name: str) -> "Cell":
        """The cell with these values for some dotted keys, under another name."""
        layers = [nested(key, value) for key, value in values.items()]
        given = reduce(overlay, layers, self.given)
        try:
            return replace(self, name=name, settings=validate(given), given=given)
        except BadInput as error:
            raise BadInput(f"In the cell {name}: {error}") from error


@dataclass(frozen=True)
class Sweep:
    """A sweep as its file and the command line define it: base settings, grids, seeds and overrides."""

    base: Tree
    grids: list[Grid]
    seeds: list[int] | None
    report: ReportOptions
    overrides: list[str]
    reuse: bool = True  # whether finished runs are copied from sweeps in sibling folders
    select: Select | None = None
    search: Search | None = None

    @classmethod
    def read(cls, file: Path, overrides: Iterable[str]) -> "Sweep":
        """Read a sweep's file."""
        file = file.expanduser().absolute()
        tree = read_tree(file)
        if not is_sweep(tree):
            raise BadInput(f"{file}: is no sweep. Write one with `base: {file.name}`, a `grid` and `seeds`.")
        return cls.of(tree, overrides, file.parent, str(file))

    @classmethod
    def of(cls, tree: Tree, overrides: Iterable[str], folder: Path, origin: str) -> "Sweep":
        """Build a sweep whose paths are relative to `folder`.

        Overrides of its own keys, such as `seeds`, change the sweep. The others apply to every cell.
        """
        overrides = list(overrides)
        if unknown_keys := [str(key) for key in tree if key not in _KEYS]:
            unknown = unknown_keys[0]
            hint = "Move it into `base`." if unknown in Experiment.model_fields else suggest(unknown, _KEYS)
            raise BadInput(f"{origin}: {unknown}: unknown key. {hint}")
        own = [text for text in overrides if re.split("[.=]", text)[0].strip() in _OVERRIDABLE]
        overridden = overlay(tree, parse_overrides(own))
        report = build(ReportOptions, overridden.get("report"), "report")
        select, search = overridden.get("select"), overridden.get("search")
        reuse = overridden.get("reuse", True)
        if not isinstance(reuse, bool):
            raise BadInput(f"reuse: should be true or false; it is {reuse!r}.")
        base_layers = (_read_layer(layer, folder) for layer in _as_list(tree.get("base")))
        return cls(
            base=reduce(overlay, base_layers, {}),
            grids=[_read_grid(grid, folder) for grid in _as_list(tree.get("grid"))] or [{}],
            seeds=_read_seeds(overridden.get("seeds")),
            report=report.model_copy(update={"paper": report.paper and str(folder / report.paper)}),
            overrides=[text for text in overrides if text not in own],
            reuse=reuse,
            select=None if select is None and search is None else build(Select, select, "select"),
            search=None if search is None else build(Search, search, "search"),
        )

    def paper_rows(self, cells: list[Cell]) -> list[dict[str, str]]:
        """Read the rows of the paper's CSV file, if the sweep names one, and check them against the cells' metrics."""
        if not self.report.paper:
            return []
        rows, metrics = [], {cell.metrics for cell in cells}
        for line in read_csv(Path(self.report.paper), ["measure"], ["value"]):
            PaperRow.parse(line.cells, line.where, metrics)  # raises if the row is faulty
            rows.append(line.cells)
        return rows

    def cells(self) -> list[Cell]:
        """Expand the grids and seeds into validated cells, each with a name of its own.

        The cells come seed by seed, so that a sweep cut short has complete comparisons.
        """
        seeds: list[Tree] = [{}] if self.seeds is None else [{"seed": seed} for seed in self.seeds]
        count = len(seeds) * sum(math.prod(map(len, grid.values())) for grid in self.grids)
        if count > MAX_CELLS:
            raise BadInput(f"grid: {count:,} cells are past the limit of {MAX_CELLS:,}. Split the sweep.")
        override_tree = parse_overrides(self.overrides)
        cells: dict[str, Cell] = {}
        for seed, grid in product(seeds, self.grids):
            common = _common_keys(grid.get("base", []))
            for layers in product(*grid.values()):
                declared = reduce(overlay, [*layers, seed], self.base)
                keys = list(dict.fromkeys(key for layer in layers for key in flatten(layer) if key not in common))
                try:
                    settings = validate(given := overlay(declared, override_tree))
                    metrics = tuple(specs_of(Metrics(settings).reported))
                    if self.report.paper:  # a paper's row may name a setting that the file leaves at its default
                        declared = validate(declared).as_tree()
                except BadInput as error:
                    name = _cell_name(keys, {"seed": 0} | declared)
                    is_varied = (
                        isinstance(error, UnknownKey) and error.key in grid and error.key.rpartition(".")[0] in KIND_AT
                    )
                    hint = " To vary it only where it exists, make `grid` a list of grids." * is_varied
                    raise BadInput(f"In the cell {name}: {error}{hint}") from error
                identity = json.dumps(settings.as_tree())
                if same := cells.get(identity):
                    cells[identity] = replace(same, declared=(*same.declared, declared))
                else:
                    cells[identity] = Cell(_cell_name(keys, settings.as_tree()), settings, (declared,), metrics, given)
        require_targets("report.targets", self.report.targets, [cell.metrics[0] for cell in cells.values()])
        require_known_measures(self.report.metrics, {spec for cell in cells.values() for spec in cell.metrics})
        uses = Counter(cell.name.lower() for cell in cells.values())
        return [_with_digest(cell) if uses[cell.name.lower()] > 1 else cell for cell in cells.values()]


def is_sweep(tree: Tree) -> bool:
    """Tell whether a file's content defines a sweep rather than one experiment."""
    return any(key in tree for key in _KEYS)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _read_layer(layer: object, folder: Path) -> Tree:
    """Load one entry of `base`: an experiment's file, or settings written in place."""
    if isinstance(layer, Mapping):
        return resolve_paths(layer, folder)
    if not isinstance(layer, str):
        raise BadInput(f"base: should be an experiment's file or its settings, not {layer!r}.")
    return load_config(folder / Path(layer).expanduser())


def _read_grid(grid: object, folder: Path, prefix: str = "") -> Grid:
    """Turn a `grid` section into its axes, by dotted key."""
    if not isinstance(grid, Mapping):
        raise BadInput("grid: should give each key its values, as in `partition.alpha: [0.1, 1]`.")
    axes: Grid = {}
    for name, values in grid.items():
        key = f"{prefix}{name}"
        if isinstance(values, Mapping):
            axes |= _read_grid(values, folder, f"{key}.")
        elif key in ("seed", "seeds"):
            raise BadInput(f"grid.{key}: write `seeds: [0, 1, 2]` beside the grid, not in it.")
        elif key == "base" and isinstance(values, list) and values:
            axes[key] = [_read_layer(value, folder) for value in values]
        elif isinstance(values, list) and values:
            axes[key] = [resolve_paths(nested(key, value), folder) for value in values]
        else:
            raise BadInput(f"grid.{key}: should be a list of one or more values in [brackets]; it is {values!r}.")
    return axes


def _read_seeds(seeds: object) -> list[int] | None:
    if seeds is None or (isinstance(seeds, list) and seeds and all(type(seed) is int for seed in seeds)):
        return seeds
    raise BadInput(f"seeds: should list the seeds, as in [0, 1, 2]; it is {seeds!r}.")


def _common_keys(experiments: list[Tree]) -> set[str]:
    """Find the keys on which all the experiments agree, which would only lengthen a cell's name."""
    leaves = [flatten(tree) for tree in experiments]
    same = {key for tree in leaves for key, value in tree.items() if all(other.get(key) == value for other in leaves)}
    return same - {"algorithm.name"}


def _cell_name(keys: list[str], tree: Tree) -> str:
    """Name a cell's folder after its values of `keys` and its seed.

    The name uses values and not positions in the grid, so that a larger grid keeps the names of a smaller one.
    """
    leaves = flatten(tree)
    parts = []
    for key in [*keys, "seed"]:
        if key not in leaves:
            continue
        value = leaves[key]
        text = re.split(r"[/:]", value)[-1] if isinstance(value, str) else json.dumps(value).removesuffix(".0")
        option = key.rpartition(".")[2]
        parts.append(text if option in ("name", "source") else f"{option}={text}")
    name = re.sub(r"[^\w.=,-]+", "-", ",".join(parts)).lstrip(".-")
    return name if len(name.encode()) <= _MAX_NAME_BYTES else f"{name[:50]},{_digest(name)}"


def _with_digest(cell: Cell) -> Cell:
    """Add a digest of the cell's settings to a name that another cell has too."""
    may_change = "rounds", "engine", "track", *(["stop"] if cell.settings.stop == Stop() else [])
    identifying = {key: value for key, value in cell.settings.as_tree().items() if key not in may_change}
    return replace(cell, name=f"{cell.name},{_digest(json.dumps(identifying))}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
