"""Job states that a real Slurm passes through too quickly to test, from a fake squeue."""

import subprocess
from itertools import chain, repeat
from pathlib import Path

import pytest

from flowsiege.sweeps import slurm
from flowsiege.sweeps.jobs import Job

ACTIVE_STATES = (
    "PENDING RUNNING SUSPENDED CONFIGURING REQUEUED REQUEUE_HOLD REQUEUE_FED RESIZING RESV_DEL_HOLD"
)
ACTIVE_STATES += " SIGNALING SPECIAL_EXIT STAGE_OUT STOPPED REVOKED COMPLETING"
FINAL_STATES = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"


@pytest.mark.parametrize(
    ("state", "is_lost"),
    [*zip(ACTIVE_STATES.split(), repeat(False)), *zip(FINAL_STATES.split(), repeat(True)), (None, True)],
)
def test_completing_job_is_classified_by_its_next_state(state, is_lost, monkeypatch):
    outputs = chain(repeat("7_0|COMPLETING\n", 3), repeat(f"7_0|{state}\n" if state else ""))

    def run_squeue(command, env, **_):
        assert "--states=all" in command
        assert "SQUEUE_PARTITION" not in env
        return subprocess.CompletedProcess(command, 0, next(outputs), "")

    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    monkeypatch.setattr(slurm.subprocess, "run", run_squeue)
    monkeypatch.setattr(slurm.shutil, "which", str)
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(slurm, "COMPLETING_TIMEOUT_SECONDS", 0.5)
    job = Job(
        key="key", command="evaluate", settings={}, sweep_directory=Path("out"), working_directory=Path()
    )
    cluster = slurm.Cluster(job.sweep_directory)
    cluster.ids[job.key] = "7_0"
    assert cluster.record_lost_jobs([job]) == (set() if is_lost else {job.key})
    assert (job.error is not None) == is_lost
