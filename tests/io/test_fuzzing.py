"""The readers that we wrote give a value or one message on any damage, soon and in little memory."""

import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flowsiege
from flowsiege.defenses.registry import load_defense
from flowsiege.io.calibration import read_matrix, read_poses, read_rigid
from flowsiege.sweeps.sweep_file import read_sweep

NASTY = [
    b"9" * 12,
    b"-1",
    b"nan",
    b"1e999",
    b"\xff\xff\xff\x7f",
    b"\0",
    b"\n",
    b"[",
    b"=",
    b"{}",
    b"[]",
    b'"',
]
EDITS = st.lists(
    st.tuples(st.integers(0, 120), st.integers(0, 8), st.sampled_from(NASTY) | st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)
SWEEP = b'grid.seed = [0]\nstep = [{command = "patch"}, {command = "locate", patch = "@patch", split = 9}]'
READERS = {
    "a.flo": (None, flowsiege.read_flow),
    "a.pfm": (None, flowsiege.read_flow),
    "ascii.pgm": (b"P2\n2 2\n1023\n0 1 2 1023\n", flowsiege.read_image),
    "binary.ppm": (b"P6\n2 2\n100\n" + bytes(12), flowsiege.read_image),
    "rigid.txt": (b"R: 1 0 0 0 1 0 0 0 1\nT: 0 1 2\n", read_rigid),
    "camera.txt": (b"P: 7 0 6 0 0 7 1 0 0 0 1 0\n", lambda path: read_matrix(path, "P", 3, 4)),
    "oxts.txt": (b"49.0 8.4 112.8 0.02 0.01 -1.2 " + b"0 " * 24, lambda path: read_poses(path, path)),
    "defense": (
        b"lgs:block=15,threshold=0.1+guard:quantile=0.9+tv",
        lambda path: load_defense(encode_text(path)),
    ),
    "sweep.toml": (SWEEP, read_sweep),
}


def encode_text(path):
    return path.read_bytes().decode(errors="replace")


@pytest.mark.parametrize("name", READERS)
@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=EDITS)
def test_damage_gives_a_value_or_an_input_error(name, edits):
    (content, read), path = READERS[name], Path(name)
    if content is None:
        flowsiege.write_flow(path, torch.ones(2, 3, 4))
        content = path.read_bytes()
    for offset, length, inserted in edits:
        offset %= len(content) + 1
        content = content[:offset] + inserted + content[offset + length :]
    path.write_bytes(content)
    tracemalloc.start()
    started = time.process_time()
    with suppress(flowsiege.InputError):
        read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26
    assert time.process_time() - started < 10
