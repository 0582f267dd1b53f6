"""`python docs/commands.py` writes commands.md and the stub api.pyi from the configs."""

import re
import subprocess
import sys
from collections import defaultdict
from inspect import getdoc, signature
from pathlib import Path

from flowsiege import api
from flowsiege.cli.commands import app
from flowsiege.config.commands import CONFIG_TYPES

HEAD = """# Commands

Each is also a [Python function](python.md), with underscores for the dashes. Bad input exits with status 2, a sweep with
a failed job with 1, and Ctrl-C with 130. `python docs/commands.py` writes this page.
"""
MIN_SHARING_COMMANDS = 3
STUB = Path(api.__file__).with_suffix(".pyi")
STUB_HEAD = """# Written by `python docs/commands.py`.
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils.data import Dataset

from flowsiege.datasets.pairs import Pairs
from flowsiege.runs.comparison import Comparison
from flowsiege.runs.record import Result
from flowsiege.threat_models.base import ThreatModel

"""


def list_options(name):
    """Yield the cells of each option: its name, meaning and default."""
    for argument in app[name].assemble_argument_collection(parse_docstring=True):
        if argument.show and not argument.children:
            default, choices = argument.field_info.default, argument.get_choices()
            shown = " ".join(map(str, default)) if isinstance(default, list) else str(default)
            meaning = argument.parameter.help + (f" Choices: {', '.join(choices)}." if choices else "")
            yield f"`{argument.name}`", meaning, "" if shown in ("None", "False") or argument.required else shown


def format_table(titles, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def describe_commands(names):
    others = [name for name in CONFIG_TYPES if name not in names]
    if len(others) < len(CONFIG_TYPES) / 2:
        return "all" + (f" but {', '.join(others)}" if others else "")
    return ", ".join(names)


def build_page():
    users = defaultdict(list)
    for name in CONFIG_TYPES:
        for option in list_options(name):
            users[option].append(name)
    shared = {option: names for option, names in users.items() if len(names) >= MIN_SHARING_COMMANDS}
    text = f"{HEAD}\n## Shared options\n\nOf the commands that keep a [run directory](results.md): {', '.join(CONFIG_TYPES)}.\n\n"
    text += format_table(["Option", "Meaning", "Default", "Commands"], [(*o, describe_commands(n)) for o, n in shared.items()])
    for name in (name for name in app if not name.startswith("-")):
        own = [option for option in list_options(name) if name not in shared.get(option, ())]
        text += f"\n## {name}\n\n{getdoc(app[name].default_command).splitlines()[0]}\n\n"
        text += format_table(["Option", "Meaning", "Default"], own)
    return text


def build_stub():
    text = STUB_HEAD
    for name in *CONFIG_TYPES, "sweep", "reproduce", "flow", "defend", "export", "report", "list":
        function = getattr(api, name)
        declaration = re.sub(r"\b(torch\.nn\.modules\.module|torch|pathlib|flowsiege[.a-z_]*)\.(?=[A-Z])", "", str(signature(function)))
        declaration = re.sub(r"(?<!\.)\bModule\b", "nn.Module", declaration)
        text += f'def {name}{declaration}:\n    """{getdoc(function).splitlines()[0]}"""\n\n'
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(formatter, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(build_page())
    STUB.write_text(build_stub())
