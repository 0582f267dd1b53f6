"""Reading a sweep file."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowsiege._utils.files import read_text
from flowsiege.errors import InputError
from flowsiege.sweeps.grids import FILE_KEYS, Cell, expand_grids, normalize_table

FREE_TEXT_KEYS = ("title", "note", "setup")


@dataclass(frozen=True)
class SweepFile:
    """A parsed sweep file.

    Attributes:
        path: Of the file.
        options: Its values for the keys in `FILE_KEYS`.
        cells: Those of all steps, in order.
    """

    path: Path
    options: dict[str, Any]
    cells: list[Cell]


def read_sweep(path: Path) -> SweepFile:
    """Parse the TOML file at `path`, and expand its grids."""
    text = read_text(path)
    try:
        content = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_suggest_fix(text)}") from None
    try:
        top_level = normalize_table(content, "the file")
        _check_paths(top_level, "")
        options = {key: top_level.pop(key) for key in FILE_KEYS if key in top_level}
        _check_file_options(options)
        steps = options.get("step", [{}])
        return SweepFile(
            path, options, expand_grids(top_level, [normalize_table(step, "a step") for step in steps])
        )
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _suggest_fix(text: str) -> str:
    if "\N{NO-BREAK SPACE}" in text:
        return "It contains no-break spaces, as text copied from a page does. Retype them as plain ones."
    return 'Text needs straight quotes, as in crop = "320x1216", and a path forward slashes.'


def _check_paths(value: Any, key: str) -> None:
    r"""In TOML, "data\raw" holds a carriage return."""
    if isinstance(value, dict):
        for name, item in value.items():
            _check_paths(item, name)
    elif isinstance(value, list):
        for item in value:
            _check_paths(item, key)
    elif isinstance(value, str) and key not in FREE_TEXT_KEYS and re.search("[\b\t\n\f\r]", value):
        raise InputError(f"{key} = {value!r} contains a control character. Write paths with forward slashes.")


def _check_file_options(options: dict[str, Any]) -> None:
    forms = {
        "title": (str, '= "TEXT"'),
        "note": (str, '= "TEXT"'),
        "out": (str, '= "DIRECTORY"'),
        "device": (str, '= "cpu"'),
        "threads": (int, "= 4"),
        "slurm": (dict, "as [slurm]"),
        "step": (list, "as [[step]]"),
        "published": (list, "as [[published]]"),
    }
    for key, value in options.items():
        expected_type, syntax = forms[key]
        if not isinstance(value, expected_type) or value == []:
            hint = " The optimizer's are 'steps'." if key == "step" else ""
            raise InputError(f"Write {key} {syntax}.{hint}")
