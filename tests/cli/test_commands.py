import json
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import QUICK_OPTIONS, convert_to_frames, create_scene, save_image

import flowsiege

OPTIONS = [
    text for key, value in QUICK_OPTIONS.items() for text in (f"--{key.replace('_', '-')}", str(value))
]


@pytest.fixture
def frame_paths(tmp_path):
    return [
        save_image(tmp_path / name, image)
        for name, image in zip(("a.png", "b.png"), create_scene(), strict=False)
    ]


def test_audit_prints_the_table_the_findings_and_the_reports_path(run_cli):
    status, out, _ = run_cli(
        "audit", *OPTIONS, "--defense", "lgs:strength=2", "lgs", "--defense", "ilp", "--out", "run"
    )
    assert status == 0
    assert "Deviation (px)" in out
    assert str(Path("run/report.html").absolute()) in out
    assert len({row.defense for row in flowsiege.load_result("run").rows}) == 4


def test_json_is_the_stored_result_and_nothing_else(run_cli):
    status, out, err = run_cli("patch", *OPTIONS, "--weights", "random", "--json", "--out", "run")
    assert status == 0
    assert json.loads(out) == json.loads(Path("run/result.json").read_text())
    assert "weights are random" in json.loads(out)["warnings"][0]
    assert "weights are random" in err
    assert flowsiege.read_patch("run/patch.png").shape == (4, 16, 16)


def test_flow_writes_what_the_network_computes(run_cli, compact, frame_paths):
    assert (
        run_cli("flow", *frame_paths, "--out", "flow.flo")[0]
        == run_cli("flow", *frame_paths, "--out", "flow.jpg")[0]
        == 0
    )
    expected = compact(*map(convert_to_frames, create_scene()[:2]))[0]
    torch.testing.assert_close(flowsiege.read_flow("flow.flo"), expected)
    assert flowsiege.read_image("flow.jpg").shape == (3, 64, 96)


def test_defend_writes_the_frame_and_its_maps(run_cli, frame_paths):
    assert run_cli("defend", frame_paths[0], "--defense", "ilp", "--out", "out.png", "--maps", "maps")[0] == 0
    torch.testing.assert_close(
        flowsiege.read_image("out.png"), flowsiege.ILP()(convert_to_frames(create_scene()[0]))[0]
    )
    assert {file.stem for file in Path("maps").iterdir()} == {
        "magnitude",
        "blocks",
        "kept",
        "raw_mask",
        "marked",
    }


def test_list_names_the_choices(run_cli):
    status, out, _ = run_cli("list")
    assert status == 0
    assert all(name in out for name in ("flownetc-compact", "raft-small", "ilp", "adaptive", "thesis"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audit --stpes 3", "--steps"),
        ("audit --steps 0", "Bad steps '0'"),
        ("audit --steps many", "Bad steps 'many'"),
        ("audit --crop 320", "as in 320x1216"),
        ("audit --size 400", "larger than the frames"),
        ("audit --recipe best", "thesis"),
        ("audit --defense lsg", "Unknown defense"),
        ("evaluate --data nowhere", "does not exist"),
        ("evaluate --data . --crop 320x512", "smaller than the crop"),
        ("evaluate --device cuda:99", "not available"),
        ("evaluate --weights a.png", "not a checkpoint"),
        ("evaluate --patch nothing.png", "nothing.png"),
        ("evaluate --limit 1 --out a.png", "Give another --out"),
        ("flow a.png b.png", "--out"),
        ("flow a.png b.png --out flow.txt", ".flo"),
        ("flow a.png b.png --out a.png", "would be lost"),
        ("defend a.png --defense lgs --out a.png", "would be lost"),
        ("train --attack fgsm --epsilon 8", "write 8/255"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(run_cli, frame_paths, arguments, message):
    before = frame_paths[0].read_bytes()
    status, out, err = run_cli(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err.partition("Error: ")[2]
    assert len(err.partition("Error: ")[2].splitlines()) == 1
    assert frame_paths[0].read_bytes() == before


def test_help_does_not_import_torch():
    code = "import sys, flowsiege.cli as c; c.main(['audit', '--help']); sys.exit('torch' in sys.modules)"
    assert "--train-data" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_resumes_to_the_same_rows(run_cli, signal_number):
    arguments = ["audit", *OPTIONS, "--defense", "lgs", "--json"]
    arguments[arguments.index("--steps") + 1] = "60"
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from flowsiege.cli import main; main()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, *arguments, "--out", "run"], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not Path("run/checkpoints/patch-none.safetensors").exists():
            time.sleep(0.005)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert not Path("run/result.json").exists()
    resumed, whole = (json.loads(run_cli(*arguments, "--out", out)[1]) for out in ("run", "whole"))
    assert resumed["rows"] == whole["rows"]


def test_arrays_are_named_and_a_tilde_is_the_home_directory(monkeypatch, tmp_path):
    for call in (
        partial(flowsiege.flow, *create_scene()[:2]),
        partial(flowsiege.evaluate, patch=create_scene()[0]),
    ):
        with pytest.raises(flowsiege.InputError, match="not ndarray"):
            call()
    monkeypatch.setenv("HOME", str(tmp_path / "ü 家"))
    flowsiege.write_flow("~/a.flo", torch.ones(2, 4, 4))
    assert flowsiege.read_flow("~/a.flo").equal(flowsiege.read_flow(tmp_path / "ü 家/a.flo"))
