from pathlib import Path

import pytest

import flowsiege

SWEEP_TEXT = """
threads = 1
crop = "64x128"
limit = 2
placements = 1

[[step]]
command = "patch"
size = 16
steps = 20
train-crop = "64x128"
grid.seed = [0, 1, 2]

[[step]]
command = "evaluate"
patch = "@patch"
grid.defense = ["none", "lgs", "ilp"]
"""


@pytest.fixture
def sweep_path():
    """A sweep of 12 jobs: three patches, each evaluated three times."""
    Path("study.toml").write_text(SWEEP_TEXT)
    return Path("study.toml")


@pytest.fixture(scope="session")
def serial_comparison(tmp_path_factory):
    file = tmp_path_factory.mktemp("serial_comparison") / "study.toml"
    file.write_text(SWEEP_TEXT)
    return flowsiege.sweep(file, workers=1, out=file.parent / "out", quiet=True)
