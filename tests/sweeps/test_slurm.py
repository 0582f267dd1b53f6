"""Against a real Slurm of one node, which listens on loopback only."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import wait_until

import flowsiege

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=1
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES
"""
SLURM_OPTIONS = {"executor": "slurm", "out": "out", "quiet": True}


def run_slurm_command(command):
    return subprocess.run(command.split(), capture_output=True, text=True, check=False).stdout.split()


@pytest.fixture(scope="module", autouse=True)
def _start_slurm():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("Slurm and munge are not installed")
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's name
        with (
            socket.create_server(("127.0.0.1", 0)) as first,
            socket.create_server(("127.0.0.1", 0)) as second,
        ):
            ports = first.getsockname()[1], second.getsockname()[1]
        host = socket.gethostname().partition(".")[0]
        text = CONFIGURATION.format(root=root, host=host, ports=ports, user=getpass.getuser())
        (root / "slurm.conf").write_text(text)
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(root / "slurm.conf"))
        files = " ".join(f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed"))
        for command in f"munged -F -f --socket={root}/munge.socket {files}", "slurmctld -D", "slurmd -D":
            daemon = stack.enter_context(subprocess.Popen(command.split(), stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)
            wait_until((root / "munge.socket").exists)
        wait_until(lambda: run_slurm_command("sinfo -h -o %t") == ["idle"])
        yield
        run_slurm_command("scancel --partition main")
        wait_until(lambda: not run_slurm_command("squeue -h"))


def test_submitted_canceled_and_submitted_again_gives_the_serial_rows(serial_comparison, sweep_path):
    assert {job.status for job in flowsiege.sweep(sweep_path, **SLURM_OPTIONS).jobs} == {"submitted"}
    queued = set(run_slurm_command("squeue -h -r -o %i"))
    assert len(queued) == 12
    flowsiege.sweep(sweep_path, **SLURM_OPTIONS)
    assert set(run_slurm_command("squeue -h -r -o %i")) <= queued  # nothing is submitted twice
    wait_until(lambda: any(Path("out/jobs").glob("*/run.json")))
    run_slurm_command("scancel --partition main")
    assert len(list(Path("out/jobs").glob("*/report.html"))) < 12
    again = flowsiege.sweep(sweep_path, wait=True, **SLURM_OPTIONS)
    assert again.rows == serial_comparison.rows
    assert "Slurm ended it" in again.warnings[0]


def test_at_its_time_limit_a_job_is_requeued_and_resumes_from_its_checkpoint():
    settings = {"size": 16, "steps": 150, "crop": "64x128", "train_crop": "64x128", "limit": 1}
    lines = [f"{key} = {value!r}" for key, value in settings.items()]
    Path("long.toml").write_text("\n".join(['command = "patch"', 'model = "slow.py:Slow"', *lines]))
    Path("slow.py").write_text(
        "import pathlib, time, torch\n"
        "class Slow(torch.nn.Module):\n"
        "    def forward(self, a, b):\n"
        "        time.sleep(0.2 * pathlib.Path('slowly').exists())\n"
        "        print('gradient') if a.requires_grad else None\n"
        "        return (a + b)[:, :2] + 9 * a.mean()\n"
    )
    Path("slowly").touch()
    flowsiege.sweep("long.toml", threads=1, slurm=["time=5"], **SLURM_OPTIONS)
    wait_until(lambda: any(Path("out/jobs").glob("*/checkpoints/patch-none.safetensors")))
    (job,) = run_slurm_command("squeue -h -o %i")
    run_slurm_command(f"scancel --signal USR2 {job}")  # what Slurm sends ahead of the limit
    wait_until(lambda: run_slurm_command("squeue -h -o %t") == ["PD"])
    Path("slowly").unlink()
    time.sleep(1.1)  # slurmd refuses a job that starts in the second in which it was stopped
    run_slurm_command(f"scontrol update JobId={job} StartTime=now")  # Slurm would hold it for two minutes
    (run,) = flowsiege.sweep("long.toml", threads=1, wait=True, **SLURM_OPTIONS).runs
    (log,) = Path("out/logs").glob("*.log")
    assert "Requeued" in log.read_text()
    assert log.read_text().count("gradient") < 150 + 20
    assert flowsiege.load_result(run).rows == flowsiege.patch("slow.py:Slow", quiet=True, **settings).rows


def test_the_cluster_example_submits_the_thesis_table():
    script = Path(__file__).parents[2] / "examples/cluster.sh"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    early_exit = ["--slurm", "setup=exit", "--threads", "1"]  # the jobs themselves are tested elsewhere
    out = subprocess.check_output(
        ["sh", script, "a", "b", "--quick", *early_exit], env=os.environ | {"PATH": path}
    )
    assert b"table 4.1" in out
    assert len(json.loads(Path("runs/thesis-table-4.1-quick/slurm/submitted.json").read_text())) == 5


def test_a_rejected_submission_gives_one_message(sweep_path, run_cli):
    status, _, err = run_cli("sweep", sweep_path, "--executor", "slurm", "--slurm", "partition=nowhere")
    assert status == 2
    assert "invalid partition" in err.lower()


@pytest.mark.parametrize(("name", "seeds"), [("it's #1 run", [0]), ("a b/50%t %j%a%A%x%% \\n", [0, 1])])
def test_output_path_is_taken_literally(name, seeds):
    Path("sweep.toml").write_text(f'command = "evaluate"\nlimit = 1\ncrop = "64x64"\ngrid.seed = {seeds}')
    out = Path("runs", name)
    comparison = flowsiege.sweep("sweep.toml", threads=1, wait=True, **SLURM_OPTIONS | {"out": out})
    assert [job.status for job in comparison.jobs] == ["done"] * len(seeds)
    assert ["completed successfully" in log.read_text() for log in out.glob("logs/*.log")] == [True] * len(
        seeds
    )
    assert [path for path in out.parent.iterdir() if not path.name.startswith(".")] == [out]
