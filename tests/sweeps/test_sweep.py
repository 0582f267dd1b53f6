import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import wait_until, write_kitti_directory

import flowsiege
from flowsiege import InputError
from flowsiege.io.weights import encode_weights


def run_sweep(text, **settings):
    Path("sweep.toml").write_text(text)
    return flowsiege.sweep("sweep.toml", **{"quiet": True, "workers": 1} | settings)


def plan_keys(text):
    return [job.key for job in run_sweep(text, dry_run=True).jobs]


def test_a_patch_is_trained_once_and_evaluated_as_by_the_command(serial_comparison):
    results = [flowsiege.load_result(run) for run in serial_comparison.runs]
    assert [job.status for job in serial_comparison.jobs] == ["done"] * 12
    assert [result.cost.steps for result in results] == [20] * 3 + [0] * 9
    assert results[4].rows == results[1].rows
    line = next(line for line in serial_comparison.rows if (line.defense, line.attack) == ("ilp", "patch"))
    assert line.seeds == [0, 1, 2]
    assert line["deviation"] == pytest.approx(sum(r.rows[-1].deviation for r in results[9:]) / 3)


@pytest.mark.parametrize("killed_process", ["worker", "parent"])
def test_after_kill_9_the_same_command_finishes_with_the_serial_rows(
    serial_comparison, sweep_path, run_cli, killed_process
):
    arguments = ["sweep", str(sweep_path), "--workers", "2", "--out", "out", "--json"]
    with subprocess.Popen([sys.executable, "-m", "flowsiege", *arguments], stdout=subprocess.PIPE) as parent:
        wait_until(lambda: any(Path("out/jobs").glob("*/run.json")))
        workers = psutil.Process(parent.pid).children()
        (workers[0] if killed_process == "worker" else parent).kill()
        output = parent.stdout.read()
    wait_until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers))
    if killed_process == "worker":
        statuses = [job["status"] for job in json.loads(output)["jobs"]]
        assert (parent.returncode, statuses.count("failed"), statuses.count("done")) == (1, 4, 8)
    finished = {file: file.stat().st_mtime_ns for file in Path("out/jobs").glob("*/report.html")}
    status, out, _ = run_cli(*arguments)
    assert status == 0
    assert json.loads(out)["rows"] == serial_comparison.model_dump(mode="json")["rows"]
    assert all(file.stat().st_mtime_ns == modification_time for file, modification_time in finished.items())


def test_shards_merge_exactly_and_a_failing_job_affects_no_other():
    Path("custom.py").write_text(
        "import torch\nclass Broken(torch.nn.Module):\n  def forward(self, x): 1 / 0\n"
    )
    write_kitti_directory(Path("kitti"), scenes=3)
    text = """
        data = "kitti"
        patch = "stripes:size=24"
        step = [
            { command = "evaluate", grid.defense = ["custom.py:Broken", "lgs"] },
            { command = "perturb", steps = 2 },
            { command = "locate", stride = 32 },
        ]
    """
    whole = run_sweep(text, out="whole")
    merged = run_sweep("split = 2" + text, out="merged")
    assert [job.status for job in merged.jobs] == ["failed", "done", "done", "done"]
    assert "ZeroDivisionError" in merged.jobs[0].error
    assert len(list(Path("merged/jobs").glob("*of2/result.json"))) == 6
    for expected, actual in zip(*(map(flowsiege.load_result, c.runs) for c in (whole, merged)), strict=True):
        assert (expected.rows, expected.samples, expected.charts) == (
            actual.rows,
            actual.samples,
            actual.charts,
        )
        assert (expected.cost.passes, [c.values for c in expected.curves]) == (
            actual.cost.passes,
            [c.values for c in actual.curves],
        )


def test_keys_follow_the_content_and_not_the_spelling(compact):
    write_kitti_directory(Path("a"))
    Path("w.safetensors").write_bytes(encode_weights(compact.state_dict(), "flownetc-compact"))
    plain = plan_keys('command = "evaluate"\ndata = "a"\ndefense = "lgs"')
    Path("a").rename("b")
    text = (
        'command = "evaluate"\ndata = "b"\ndefense = "LGS:strength=10"\nseed = 0\nweights = "w.safetensors"'
    )
    assert plan_keys(text) == plain
    Path("w.safetensors").write_bytes(encode_weights({k: v / 2 for k, v in compact.state_dict().items()}, ""))
    halved = plan_keys(text)
    write_kitti_directory(Path("b"), size=(64, 100))
    assert len({*plain, *halved, *plan_keys(text)}) == 3


def test_an_explicit_default_gives_the_same_key():
    assert plan_keys('command = "patch"') == plan_keys('command = "patch"\nsize = 100\nsteps = 1000')
    assert plan_keys('command = "train"') == plan_keys('command = "train"\nsteps = 4500\nrecipe = "quick"')


def test_a_step_inherits_the_axes_of_the_steps_that_its_grid_names():
    text = """
        grid.seed = [0, 1, 2]
        step = [
            { command = "train", name = "plain" },
            { command = "train", name = "hard", attack = "pgd" },
            { command = "evaluate", grid.weights = ["@plain", "@hard"] },
        ]
    """
    assert len(set(plan_keys(text))) == len(plan_keys(text)) == 12


def test_another_file_cannot_reuse_a_sweeps_directory(serial_comparison, sweep_path):
    with pytest.raises(InputError, match="holds other results"):
        flowsiege.sweep(sweep_path, out=serial_comparison.files[0].parent)


def test_a_dry_run_lists_and_estimates_and_writes_nothing(sweep_path, run_cli):
    status, out, _ = run_cli("sweep", sweep_path, "--dry-run")
    assert (status, out.count("patch=@patch")) == (0, 9)
    assert "12 of 12 job(s) are left: roughly 0:0" in out
    assert not Path("runs").exists()


def test_a_patch_is_never_evaluated_on_the_pairs_that_it_was_trained_on():
    write_kitti_directory(Path("kitti"), scenes=4)
    text = """
        size = 16
        steps = 1
        step = [{{ command = "patch", {} }}, {{ command = "evaluate", patch = "@patch", {} }}]
    """
    result = flowsiege.load_result(run_sweep(text.format('data = "kitti"', "limit = 3")).runs[1])
    assert {sample.id for sample in result.samples} == {"000000", "000001"}
    with pytest.raises(InputError, match="evaluated on pairs that patch trains on"):
        run_sweep(text.format('train_data = "kitti"', 'data = "kitti"'))


def test_paths_start_at_the_file_which_may_be_saved_by_notepad():
    write_kitti_directory(Path("study/kitti"))
    Path("study/s.toml").write_bytes(b'\xef\xbb\xbfcommand = "evaluate"\r\ndata = "kitti"\r\n')
    assert len(flowsiege.sweep("study/s.toml", dry_run=True).jobs) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('command = "patch"\nstpes = 3', "Unknown key 'stpes'. Did you mean 'steps'"),
        ('command = "patch"\n[grid]\nsede = [1]', "Did you mean 'seed'"),
        ('[[step]]\ncommand = "patch"\nsise = 3', "Did you mean 'size'"),
        ('comand = "patch"', "Did you mean 'command'"),
        ('command = "pach"', "Did you mean 'patch'"),
        ("seed = 1", "Say which command"),
        ('command = "patch"\nstep = 3', "are 'steps'"),
        ('command = "patch"\nseed = [1, 2]', r"put it under \[grid\]"),
        ('command = "patch"\ngrid.seed = []', "no value for seed"),
        ('command = "patch"\ngrid.size = [50, 400]', "size=400: A patch of 400x400 is larger"),
        ('command = "audit"\ngrid.defense = ["lgs", "ipl"]', "Did you mean 'ilp'"),
        ('command = "evaluate"\ngrid.data = ["nowhere"]', "does not exist"),
        ('command = "evaluate"\nweights = "lost.pth"', "lost.pth"),
        ('[[step]]\ncommand = "evaluate"\npatch = "@train"', "Unknown earlier step"),
        ('command = "tune"\ndefense = "jpeg"', "defense.* .?lgs"),
        ('command = "train"\nmodel = "dis"', "no weights to train"),
        ('command = "patch"\nseeds = 3\nsteps = 2', "cannot share"),
        (
            'step = [{command = "perturb"}, {command = "perturb", name = "b", perturbation = "@perturb"}]',
            "trains no",
        ),
        ('command = "patch"\nsize = [50, 100]', r"put it under \[grid\]"),
        ('command = "patch"\nsize = "20x2000"', "20x2000 is larger"),
        ('command = "patch"\nreport = false', "Unknown key 'report'"),
        ('command = "evaluate"\nshard = [0, 2]', "Unknown key 'shard'"),
        ('command = "patch"\nloss = "absent.py:f"', "absent.py"),
        ('command = "evaluate"\nmask = "absent.png"', "absent.png"),
        ('command = "evaluate"\nmask = [5000, 0, 5010, 10]', "mask"),
        ('command = "perturb"\nattack = "universal"\ntarget = "next"', "two or more pairs"),
        ('command = "transfer"\nmodels = ["flownetc-compact"]', "two or more"),
        ('command = "patch"\ncrop = 320x1216', "line 2.*straight quotes"),
        ('command = "patch"\n[slurm]\npartiton = "a"', "Did you mean 'partition'"),
        ('command = "patch"\n[slurm]\ntime = "2h"', "Give minutes"),
        (f'command = "patch"\ngrid.seed = {[*range(400)]}\ngrid.steps = {[*range(400)]}', "the limit"),
    ],
    ids=lambda text: text[:40],
)
def test_invalid_input_raises_before_any_job_starts(text, message):
    with pytest.raises(InputError, match=message):
        run_sweep(text)
    assert not Path("runs").exists()
