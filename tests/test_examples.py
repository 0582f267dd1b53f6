import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from helpers import QUICK_OPTIONS, create_scene, write_kitti_directory

import flowsiege
from flowsiege.io.videos import write_video

ROOT = Path(__file__).parents[1]


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def test_own_network_on_a_video():
    image = create_scene(size=(128, 192))[0]
    write_video(Path("drive.mp4"), (np.roll(image, 2 * n, 1) for n in range(40)), 25)
    result = load_example("own_network.py")(
        "drive.mp4", **QUICK_OPTIONS | {"crop": None, "resize": "192x256"}
    )
    assert result.row("ilp", "adaptive").deviation > 0
    assert not any("convention" in warning for warning in result.warnings)


def test_own_defense_gives_a_latex_table():
    load_example("own_defense.py")(seeds=2, **QUICK_OPTIONS)
    table = Path("table.tex").read_text()
    for threat in "random-pose", "fixed-pose", "moving":
        assert re.search(rf"Posterize & adaptive & {threat} & 2 & [\d.]+ \$\\pm\$", table)


def test_the_cluster_example_names_what_is_missing_before_it_submits():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["sh", ROOT / "examples/cluster.sh", "kitti 2015", "raw", "--dry-run"]
    ended = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert (ended.returncode, "--data kitti 2015: KITTI 2015" in ended.stderr) == (2, True)


def test_pgd_in_a_training_loop_changes_the_weights(capsys):
    model = load_example("pgd_in_training_loop.py")(write_kitti_directory(Path("kitti"), scenes=1), steps=4)
    errors = [float(value) for value in re.findall(r"EPE ([\d.]+)", capsys.readouterr().out)]
    assert errors[-1] < errors[0]
    assert model.training
    assert not all(map(torch.equal, model.parameters(), flowsiege.load_model().parameters()))


def test_a_rectangle_in_a_region_makes_an_object_look_still():
    before, after = load_example("freeze_an_object.py")()
    assert before > 4
    assert after < before / 3


def test_a_custom_metric_is_in_the_report():
    result = load_example("custom_metric.py")(**QUICK_OPTIONS, skip_worst=True, skip_blind=True)
    assert result.row("none", "none")["reversed"] == 0 < result.row("none", "patch")["reversed"]
    assert "reversed (%)" in (result.folder / "report.html").read_text().lower()
