"""Code that is given as FILE.py:NAME or MODULE:NAME, and its part of the cache key."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import flowsiege
from flowsiege.runs.identity.modules import identify_module

NETWORK = """
import importlib, os, sys
from torch import nn
{header}
class Net(nn.Module):
    def forward(self, frame1, frame2):
        {statement}
        return 0 * frame1[:, :2] + FLOW
"""
APPEND_PATH = "sys.path.append(os.path.dirname(__file__) + '/core')"
IMPORT_STYLES = {
    "sibling": ("layers.py", "from layers import FLOW", "pass"),
    "namespace package": ("core/layers.py", "from core.layers import FLOW", "pass"),
    "search path": ("core/layers.py", f"{APPEND_PATH}\nfrom layers import FLOW", "pass"),
    "deferred": ("layers.py", "", "from layers import FLOW"),
    "dynamic": ("layers.py", "FLOW = importlib.import_module('lay' + 'ers').FLOW", "pass"),
}


@pytest.fixture(autouse=True)
def _restore_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def write_fork(directory, style, value):
    helper, header, statement = IMPORT_STYLES[style]
    Path(directory, helper).parent.mkdir(parents=True, exist_ok=True)
    Path(directory, helper).write_text(f"FLOW = {value}\n")
    Path(directory, "net.py").write_text(NETWORK.format(header=header, statement=statement))
    return f"{directory}/net.py:Net"


def compute_flow(model):
    return model(*torch.zeros(2, 1, 3, 8, 8)).mean().item()


@pytest.mark.parametrize("style", IMPORT_STYLES)
def test_forks_run_their_own_modules(style):
    first, second = (flowsiege.load_model(write_fork(f"fork{n}", style, n)) for n in (1, 5))
    assert [compute_flow(model) for model in (first, second, first, second)] == [1, 5, 1, 5]


@pytest.mark.parametrize("style", IMPORT_STYLES)
def test_an_edited_helper_is_imported_again_and_changes_the_source_hash(style, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    hashes = []
    for value in 1, 1, 5:
        model = flowsiege.load_model(write_fork("fork", style, value))
        hashes.append(identify_module(model).source)
        assert compute_flow(model) == value
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_module_that_the_caller_imported_is_neither_used_nor_replaced(monkeypatch):
    write_fork("caller", "sibling", 1)
    monkeypatch.syspath_prepend("caller")
    monkeypatch.delitem(sys.modules, "layers", raising=False)
    callers_module = importlib.import_module("layers")
    assert compute_flow(flowsiege.load_model(write_fork("fork", "sibling", 5))) == 5
    assert sys.modules.pop("layers") is callers_module


def test_a_global_from_the_environment_changes_the_identity(monkeypatch):
    Path("net.py").write_text(NETWORK.format(header="FLOW = float(os.environ['FLOW'])", statement="pass"))
    identities = []
    for value in "1", "1", "2":
        monkeypatch.setenv("FLOW", value)
        identities.append(identify_module(flowsiege.load_model("net.py:Net")))
    assert identities[0] == identities[1] != identities[2]


def test_an_unrelated_file_and_the_location_leave_the_source_hash_as_it_is():
    first = identify_module(flowsiege.load_model(write_fork("here", "sibling", 1)))
    reference = write_fork("there", "sibling", 1)
    Path("there/plot.py").write_text("print()")
    assert identify_module(flowsiege.load_model(reference)).source == first.source
