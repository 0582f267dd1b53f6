"""The Python functions, and what adding a command, attack, defense or metric takes."""

import inspect
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import flowsiege
from flowsiege.config.commands import CONFIG_TYPES

SOURCE = Path(flowsiege.__file__).parent
# For each kind: its one new file, and the registry with the one line that follows a marker there.
EXTENSIONS = {
    "commands/count.py": (
        '''
from flowsiege.commands.base import Command
from flowsiege.commands.shared.data import open_evaluation_set
from flowsiege.commands.shared.conditions import run_conditions
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.evaluation import PoseConfig
from flowsiege.evaluation.conditions import Condition
from flowsiege.runs.parts import ResultPart
from flowsiege.structures.finding import Finding
class CountConfig(PoseConfig):
    """Count the pairs."""
    command = "count"
def run_count(config, setup):
    conditions = [Condition(setup.targets[0])]
    return run_conditions(config, setup, open_evaluation_set(config), lambda run: (conditions, ResultPart()))
def build_findings(result):
    yield Finding(headline=f"{result.rows[0].pairs} pairs counted.", detail="")
COMMAND = Command(CountConfig, with_setup(run_count), build_findings)
''',
        ("config/commands.py", 'TrainConfig",\n', '"flowsiege.commands.count:CountConfig",\n'),
    ),
    "attacks/noise_only.py": (
        """
from flowsiege.attacks.perturbation import PerturbationMethod, bind_method, run_method
def sample_noise(problem):
    return problem.create_threat_model(is_random=True)
uniform = bind_method(run_method, PerturbationMethod("uniform", "Noise.", sample_noise))
""",
        ("attacks/__init__.pyi", "as apgd\n", "from .noise_only import uniform as uniform\n"),
    ),
    "defenses/dim.py": (
        """
from flowsiege.defenses.base import Preprocessing
class Dim(Preprocessing):
    name = "dim"
    def forward(self, frames):
        return frames / 2
""",
        (
            "defenses/registry.py",
            'smoothing:TV"),\n',
            '"dim": resolve_name("flowsiege.defenses.dim:Dim"),\n',
        ),
    ),
    "metrics/flow_norm.py": (
        """
from flowsiege.metrics.base import Metric
speed = Metric("speed", lambda flow, inputs: flow.norm(dim=1).mean((1, 2)), "px")
""",
        ("metrics/__init__.pyi", "as Metric\n", "from .flow_norm import speed as speed\n"),
    ),
}
USE_EXTENSIONS = """
import flowsiege
from flowsiege.cli import main
main("count --crop 64x64 --limit 2 --no-report".split())
result = flowsiege.perturb(attack="uniform", defense="dim", crop="64x64", limit=1, report=False)
assert result.row("dim", "uniform").speed > 0 and flowsiege.count.__doc__.startswith("Count")
"""


def test_a_command_an_attack_a_defense_and_a_metric_each_take_one_file_and_one_line():
    package = shutil.copytree(SOURCE, Path("source/flowsiege"))
    for file, (text, (registry, marker, line)) in EXTENSIONS.items():
        (package / file).write_text(text)
        (package / registry).write_text((package / registry).read_text().replace(marker, marker + line))
    environment = os.environ | {"PYTHONPATH": str(package.parent.resolve())}
    completed = subprocess.run(
        [sys.executable, "-c", USE_EXTENSIONS], env=environment, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    assert "2 pairs counted." in completed.stdout


@pytest.mark.parametrize("name", [*CONFIG_TYPES, "flow", "sweep", "reproduce"])
def test_a_function_has_a_keyword_for_each_option(name):
    parameters = inspect.signature(getattr(flowsiege, name)).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert {"out", "device", "quiet"} <= parameters.keys()
    assert not re.search(r" --[a-z]", getattr(flowsiege, name).__doc__)


def test_the_stub_for_editors_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/commands.py"))
    assert (SOURCE / "api.pyi").read_text() == script["build_stub"]()


def test_messages_name_the_parameters_of_the_caller(run_cli):
    with pytest.raises(flowsiege.InputError, match="`train_data` is for training"):
        flowsiege.perturb(train_data="frames")
    assert "--train-data is for training" in run_cli("perturb", "--train-data", "frames")[2]


def list_public_callables():
    for package in (
        flowsiege,
        flowsiege.attacks,
        flowsiege.metrics,
        flowsiege.threat_models,
        flowsiege.transforms,
    ):
        for name in package.__all__:
            if inspect.isfunction(value := getattr(package, name)) or inspect.isclass(value):
                yield pytest.param(value, id=f"{package.__name__}.{name}")


@pytest.mark.parametrize("value", list(list_public_callables()))
def test_a_public_name_documents_its_arguments(value):
    documentation = value.__doc__ or ""
    parameters = inspect.signature(value).parameters.keys() - {"args", "kwargs"}
    assert documentation
    assert [name for name in parameters if not re.search(rf"\b{name}\b", documentation)] == []
