"""Users' code runs its own files, and its identity follows every setting that it reads."""

import importlib
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from helpers import create_frames
from torch import nn

import flowsiege
from flowsiege.defenses.registry import load_defense
from flowsiege.runs.identity.modules import identify_module

ARGUMENTS = Namespace(limit=0.5)
NETWORK = """
from torch import nn
class Network(nn.Module):
    def forward(self, frame1, frame2):
        return 0 * frame1[:, :2] + FLOW
"""


@pytest.fixture(autouse=True)
def _restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in "fork_layers", "fork_net", "edited_helper":
        sys.modules.pop(name, None)


def write_source(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_forks(entry_file):
    for fork, value in ("a", 1), ("b", 5):
        write_source(f"{fork}/core/fork_layers.py", f"FLOW = {value}")
        header = f"import sys\nsys.path.insert(0, {str(Path(fork, 'core').resolve())!r})\n"
        write_source(entry_file.format(fork), f"{header}from fork_layers import FLOW{NETWORK}")


def compute_mean_flow(reference):
    return flowsiege.load_model(reference)(*create_frames()).mean().item()


@pytest.mark.parametrize(
    ("entry_file", "reference"),
    [("wrappers/{}.py", "wrappers/{}.py:Network"), ("{}/fork_net.py", "{}.fork_net:Network")],
)
def test_forks_that_extend_the_search_path_run_their_own_files(entry_file, reference):
    write_forks(entry_file)
    assert [compute_mean_flow(reference.format(fork)) for fork in "abab"] == [1, 5, 1, 5]


def test_a_fork_that_the_caller_imported_does_not_replace_another():
    write_forks("{}/fork_net.py")
    sys.path.insert(0, str(Path("a").resolve()))
    assert importlib.import_module("fork_net").FLOW == 1
    assert compute_mean_flow("b/fork_net.py:Network") == 5
    assert sys.modules["fork_layers"].FLOW == 1


def test_an_edited_helper_is_imported_again_although_the_caller_has_it():
    write_source("edited_helper.py", "FLOW = 1")
    write_source("entry.py", f"from edited_helper import FLOW{NETWORK}")
    sys.path.insert(0, str(Path.cwd()))
    importlib.import_module("edited_helper")
    assert compute_mean_flow("entry.py:Network") == 1
    write_source("edited_helper.py", "FLOW = 5")
    assert [compute_mean_flow("entry.py:Network") for _ in range(2)] == [5, 5]


def test_an_import_inside_pair_finds_the_file_of_its_own_fork():
    source = """import flowsiege
class Defense(flowsiege.Preprocessing):
    def pair(self, frame1, frame2):
        from fork_layers import LEVEL
        return 0 * frame1 + LEVEL, frame2
"""
    for fork, level in ("a", 0.25), ("b", 0.5):
        write_source(f"{fork}/fork_layers.py", f"LEVEL = {level}")
        write_source(f"{fork}/defense.py", source)
    defenses = [load_defense(f"{fork}/defense.py:Defense") for fork in "ab"]
    assert [defense.pair(*create_frames())[0].mean().item() for defense in defenses] == [0.25, 0.5]


def get_limit():
    return ARGUMENTS.limit


class Clamp(nn.Module):
    floor = 0.1

    def forward(self, frames):
        return frames.clamp(self.floor, get_limit())


@pytest.mark.parametrize(("owner", "name"), [(ARGUMENTS, "limit"), (Clamp, "floor")])
def test_class_attributes_and_global_variables_change_the_identity(monkeypatch, owner, name):
    before = identify_module(Clamp())
    assert identify_module(Clamp()) == before
    monkeypatch.setattr(owner, name, 0.25)
    assert identify_module(Clamp()) != before


def test_a_global_variable_that_no_method_reads_does_not_change_the_identity():
    header = "import time\nSTART, FLOW = time.time(), 1\ndef log_time():\n    print(time.time() - START)"
    write_source("entry.py", header + NETWORK)
    first, second = (identify_module(flowsiege.load_model("entry.py:Network")) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("is_buffer", [False, True])
def test_tensors_outside_the_state_dict_identify_an_unused_module(is_buffer):
    def identify_kernel(value):
        module, kernel = Clamp(), torch.full((3, 11, 11), value)
        if is_buffer:
            module.register_buffer("kernel", kernel, persistent=False)
        else:
            module.kernel = kernel
        return identify_module(module, is_unused=True)

    assert identify_kernel(1.0) == identify_kernel(1.0) != identify_kernel(0.5)


def test_a_dynamically_imported_file_changes_the_identity():
    header = "import importlib, sys\nsys.path.insert(0, 'lib')\n"
    header += "FLOW = importlib.import_module('fork_layers').FLOW"
    write_source("entry/net.py", header + NETWORK)
    sources = []
    for value in 1, 5:
        write_source("lib/fork_layers.py", f"FLOW = {value}")
        sources.append(identify_module(flowsiege.load_model("entry/net.py:Network")).source)
    assert sources[0] != sources[1]


def test_an_attribute_whose_getattr_raises_key_error_is_identified():
    class Config:
        def __init__(self, limit):
            self.values = {"limit": limit}

        def __getattr__(self, name):
            return self.values[name]

    first, second = Clamp(), Clamp()
    first.config, second.config = Config(1), Config(2)
    assert identify_module(first) != identify_module(second)
