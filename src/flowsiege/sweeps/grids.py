"""Expanding a sweep's steps and grids into cells."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from typing import Any, get_origin

from pydantic.fields import FieldInfo

from flowsiege._utils.settings import DEFAULT_MODEL
from flowsiege.config.commands import CONFIG_TYPES
from flowsiege.config.evaluation import PoseConfig
from flowsiege.config.fields import Hidden
from flowsiege.config.signatures import MAPPING_FIELDS
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.structures.records import Setting

MAX_JOBS = 100_000
FILE_KEYS = ("title", "note", "out", "device", "threads", "slurm", "step", "published")
STEP_KEYS = ("command", "name", "grid", "split")
RESERVED_OPTIONS = ("out", "device", "quiet", "report")  # the sweep sets them for each job
AUDIT_SINGULAR_KEYS = {"defense": "defenses", "threat": "threats"}  # as on the command line
PRODUCERS = {"patch": ("patch", "audit", "tune"), "weights": ("train",), "perturbation": ("perturb",)}
# A step that uses another's artifact evaluates it the same way, unless it sets these itself.
INHERITED_OPTIONS = {
    *(PoseConfig.model_fields.keys() - {"save"}),
    "defense",
    "mask",
    "region",
    "frame_transforms",
    "patch_transforms",
}


@dataclass(frozen=True)
class Cell:
    """One point of a step's grid.

    Attributes:
        step: The step's name.
        command: The command's name.
        settings: The command's arguments.
        labels: Its value on each axis, for display.
        split: Pairs per shard. Default: the command's.
        sources: The indices of the cells that write its patch, weights or perturbation, by that option.
    """

    step: str
    command: str
    settings: dict[str, Any]
    labels: dict[str, Setting]
    split: int | None = None
    sources: dict[str, int] = field(default_factory=dict)


def normalize_table(table: Any, description: str) -> dict[str, Any]:
    """Return `table` with lowercase keys and underscores for dashes; `description` names it in errors."""
    if not isinstance(table, dict):
        raise InputError(f"{description} must be a table of settings, not {table!r}.")
    keys = [key.replace("-", "_").lower() for key in table]
    if len(set(keys)) < len(keys):
        raise InputError(f"{max(keys, key=keys.count)} is set twice. Keep one.")
    return dict(zip(keys, table.values(), strict=True))


def expand_grids(top_level: dict[str, Any], steps: list[dict[str, Any]]) -> list[Cell]:
    """Return the cells of `steps`; `top_level` has the file's other keys, which hold for each step."""
    shared_grid = normalize_table(top_level.pop("grid", {}), "grid")
    step_defaults = {key: top_level.pop(key) for key in STEP_KEYS if key in top_level}
    steps = [step_defaults | step for step in steps]
    _check_shared_keys(top_level, shared_grid, [step.get("command") for step in steps])
    options_by_axis = {
        axis: {option for settings, _ in _iterate_points({axis: values}, MAX_JOBS) for option in settings}
        for axis, values in shared_grid.items()
    }
    inherited_options = INHERITED_OPTIONS.union(*options_by_axis.values())
    cells: list[Cell] = []
    axes_by_step: dict[str, set[str]] = {}
    for step in steps:
        command = step.pop("command")
        grid = normalize_table(step.pop("grid", {}), "grid")
        name = str(step.pop("name", command))
        split = step.pop("split", None)
        valid_keys = _list_valid_keys(command)
        if name in axes_by_step:
            raise InputError(f'Two steps are named {name}. Rename one, as in name = "{name}-2".')
        if split is not None and (type(split) is not int or split < 1):
            raise InputError(f"Bad split '{split}': give the number of pairs in a shard, 1 or more.")
        if duplicates := step.keys() & grid.keys():
            raise InputError(f"{min(duplicates)} is both set and in the grid. Keep one.")
        defaults = {key: value for key, value in top_level.items() if key in valid_keys}
        axes_by_step[name] = grid.keys() & INHERITED_OPTIONS
        for point, step_labels in _iterate_points(grid, MAX_JOBS - len(cells)):
            step_settings = step | point
            # A step that uses another's artifact inherits that step's axes with it.
            source_steps = [
                value[1:] for key, value in step_settings.items() if _is_step_reference(key, value)
            ]
            inherited_axes = {axis for source in source_steps for axis in axes_by_step.get(source, ())}
            axes = {
                axis: values
                for axis, values in shared_grid.items()
                if axis not in {*inherited_axes, *grid}
                and (axis in valid_keys or _is_compound_axis(values))
                and not options_by_axis[axis] <= step_settings.keys()
            }
            axes_by_step[name] |= {*axes, *inherited_axes}
            for settings, labels in _iterate_points(axes, MAX_JOBS - len(cells)):
                if unknown_keys := (settings | step_settings).keys() - valid_keys:
                    choices = [*sorted(valid_keys), *STEP_KEYS]
                    raise create_unknown_name_error(f"key for {command}", min(unknown_keys), choices)
                labels = {key: value for key, value in labels.items() if key not in step_settings}
                cell = Cell(name, command, settings | step_settings, labels | step_labels, split)
                cells += _expand_sources(cell, defaults, cells, inherited_options)
                _check_job_count(len(cells), MAX_JOBS)
    return cells


def _check_shared_keys(top_level: dict[str, Any], grid: dict[str, Any], commands: list[Any]) -> None:
    names = CONFIG_TYPES if None in commands else commands
    valid_keys = {key for name in names for key in _list_valid_keys(name)}
    if unknown_keys := top_level.keys() - valid_keys:
        raise create_unknown_name_error(
            "key", min(unknown_keys), [*sorted(valid_keys), *FILE_KEYS, *STEP_KEYS]
        )
    if None in commands:
        raise InputError(
            f'Say which command to run, as in command = "patch". Choose from: {", ".join(CONFIG_TYPES)}.'
        )
    for axis, values in grid.items():
        if axis not in valid_keys and not _is_compound_axis(values):
            raise create_unknown_name_error("key", axis, sorted(valid_keys))


@cache
def _get_options(command: str) -> dict[str, FieldInfo]:
    return {
        name: info
        for name, info in CONFIG_TYPES[command].model_fields.items()
        if name not in RESERVED_OPTIONS and Hidden not in info.metadata
    }


def _list_valid_keys(command: Any) -> set[str]:
    if not isinstance(command, str) or command not in CONFIG_TYPES:
        raise create_unknown_name_error("command", str(command), CONFIG_TYPES)
    return {*_get_options(command), *(AUDIT_SINGULAR_KEYS if command == "audit" else ())}


def _is_step_reference(key: str, value: Any) -> bool:
    return key in PRODUCERS and isinstance(value, str) and value.startswith("@")


def _is_compound_axis(values: Any) -> bool:
    """Settings that vary together are listed as tables, under any name."""
    return isinstance(values, list) and bool(values) and all(isinstance(value, dict) for value in values)


def _check_job_count(count: int, max_count: int) -> None:
    if count > max_count:
        raise InputError(f"The grid has more than {MAX_JOBS:,} jobs, which is the limit. Split the file.")


def _iterate_points(
    axes: dict[str, Any], max_count: int
) -> Iterator[tuple[dict[str, Any], dict[str, Setting]]]:
    """Yield the settings and the labels of each combination of the values of `axes`."""
    axes = {axis: values if isinstance(values, list) else [values] for axis, values in axes.items()}
    for axis, values in axes.items():
        if not values:
            raise InputError(f"The grid has no value for {axis}. Give one, or leave it out.")
    _check_job_count(math.prod(map(len, axes.values())), max_count)
    for point in product(*axes.values()):
        settings: dict[str, Any] = {}
        labels: dict[str, Any] = {}
        for axis, value in zip(axes, point, strict=True):
            axis_settings = normalize_table(value, axis) if isinstance(value, dict) else {axis: value}
            label = axis_settings.pop("label", None)
            settings |= axis_settings
            labels |= {axis: label} if label else axis_settings
        yield settings, {k: v if type(v) in (int, float, str) else str(v) for k, v in labels.items()}


def _get_network_name(settings: dict[str, Any]) -> str:
    """Return the network's name without its options."""
    return re.sub(r":\w+=.*", "", str(settings.get("model", DEFAULT_MODEL)))


def _find_source_indices(option: str, step: str, earlier_cells: list[Cell]) -> list[int]:
    indices = [index for index, cell in enumerate(earlier_cells) if cell.step == step]
    if not indices:
        raise create_unknown_name_error("earlier step", step, dict.fromkeys(c.step for c in earlier_cells))
    if earlier_cells[indices[0]].command not in PRODUCERS[option]:
        raise InputError(f"The step {step} makes no {option}: {' and '.join(PRODUCERS[option])} do.")
    return indices


def _expand_sources(
    cell: Cell, defaults: dict[str, Any], earlier_cells: list[Cell], inherited_options: set[str]
) -> Iterator[Cell]:
    """Yield `cell` once for each job of the steps that it names with @."""
    inherited_options = inherited_options & _get_options(cell.command).keys()
    if "position" in cell.settings:  # the two exclude each other, and TOML cannot unset a key
        inherited_options.discard("region")
    candidates = {
        option: _find_source_indices(option, value[1:], earlier_cells)
        for option, value in cell.settings.items()
        if _is_step_reference(option, value)
    }
    for indices in product(*candidates.values()):
        settings = dict(defaults)
        labels: dict[str, Setting] = {}
        sources: dict[str, int] = {}
        for source in (earlier_cells[index] for index in indices):
            source_settings = source.settings
            if source.command == "audit" and "defense" in source.labels:
                source_settings = source_settings | {"defense": source_settings["defenses"][0]}
            settings |= {key: value for key, value in source_settings.items() if key in inherited_options}
            sources |= {
                option: index
                for option, index in source.sources.items()
                if option in INHERITED_OPTIONS and option not in cell.settings
            }
            labels |= source.labels
        changes_network = _get_network_name(settings | cell.settings) != _get_network_name(settings)
        settings |= cell.settings
        sources |= dict(zip(candidates, indices, strict=True))
        if changes_network and "weights" not in cell.settings and indices:
            settings.pop("weights", None)  # they belong to the other network
            sources.pop("weights", None)
        settings = _normalize_lists(cell, settings)
        labels |= cell.labels | {option: f"@{earlier_cells[index].step}" for option, index in sources.items()}
        settings = {key: value for key, value in settings.items() if key not in sources}
        yield Cell(cell.step, cell.command, settings, labels, cell.split, sources)


def _normalize_lists(cell: Cell, settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with a list for each list option of the command of `cell`, and for no scalar one."""
    settings = dict(settings)
    if cell.command == "audit":
        for singular, plural in AUDIT_SINGULAR_KEYS.items():
            if singular in settings:
                settings[plural] = cell.settings.get(plural, settings.pop(singular))
    for key, value in settings.items():
        annotation = _get_options(cell.command)[key].annotation
        if isinstance(value, list):
            if annotation in (int, str, int | None) or key == "size":  # [50, 100] would be a rectangle
                raise InputError(f"{key} takes one value. To try several, put it under [grid].")
        elif get_origin(annotation) is list and not (key in MAPPING_FIELDS and isinstance(value, dict)):
            settings[key] = [value]
    return settings
