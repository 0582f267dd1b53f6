"""Running jobs as Slurm arrays. Their state comes from `squeue`, since some clusters have no `sacct`."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError
from submitit.helpers import Checkpointable

from flowsiege._utils.files import read_text, write_bytes
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.sweeps.jobs import Job
from flowsiege.sweeps.worker import execute_job, record_failure

MAX_ARRAY_SIZE = 1000  # Slurm's default limit
MAX_REQUEUES = 100  # after a time limit
DEFAULT_MINUTES = 240
INTEGER_KEYS = ("cpus_per_task", "gpus_per_node", "signal_delay_s")
STRING_KEYS = ("partition", "account", "qos", "mem", "gres", "constraint", "exclude", "nodelist", "job_name")
OTHER_KEYS = ("time", "setup", "additional_parameters")
# From squeue(1). A job in any other state runs, or may still run.
FINAL_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
COMPLETING_TIMEOUT_SECONDS = 60  # Slurm's default KillWait is 30 s
POLL_SECONDS = 1.0
PATTERN_CHARACTERS = re.compile(r"[%\\\n]")


class _Task(Checkpointable):
    """Slurm requeues it unchanged, and it resumes from its run's checkpoints."""

    def __call__(self, job: str, device: str | None) -> None:
        execute_job(Job.model_validate_json(job), device)


def parse_slurm_settings(table: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Return submitit's parameters for the file's `table`, overridden by KEY=VALUE `assignments`."""
    settings: dict[str, Any] = {"time": DEFAULT_MINUTES}
    for key, value in [*table.items(), *(assignment.partition("=")[::2] for assignment in assignments)]:
        key = key.replace("-", "_")
        if key not in (*INTEGER_KEYS, *STRING_KEYS, *OTHER_KEYS):
            raise create_unknown_name_error("Slurm setting", key, (*INTEGER_KEYS, *STRING_KEYS, *OTHER_KEYS))
        if (key in INTEGER_KEYS and not str(value).isdecimal()) or value == "":
            raise InputError(f"Bad Slurm setting {key} '{value}'. Write KEY=VALUE, with a count as a number.")
        if key == "additional_parameters" and not isinstance(value, dict):
            raise InputError("Write further sbatch options in the table [slurm.additional_parameters].")
        if key == "setup":
            value = list(map(str, value if isinstance(value, list) else [value]))
        elif key == "time":
            value = _parse_minutes(str(value))
        elif key in INTEGER_KEYS:
            value = int(value)
        settings[key] = value
    return settings


def _parse_minutes(text: str) -> int:
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        text = str(60 * (24 * days + hours) + minutes + (seconds > 0))
    if not text.isdecimal() or not int(text):
        raise InputError(f"Bad Slurm time '{text}'. Give minutes, or [DAYS-]HH:MM:SS.")
    return int(text)


class Cluster:
    """Stores each job's Slurm ID in `sweep_directory`, so that a later command submits none twice."""

    def __init__(self, sweep_directory: Path):
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise InputError(
                "Slurm's sbatch was not found. Run this on a login node, or leave out --executor."
            )
        self.directory = sweep_directory / "slurm"
        self.ids_path = self.directory / "submitted.json"
        self.ids: dict[str, str] = json.loads(read_text(self.ids_path)) if self.ids_path.exists() else {}

    def list_queued_keys(self) -> set[str]:
        """Return the keys of the jobs that Slurm has not ended, including those that are COMPLETING."""
        return {key for key, state in self._query_states().items() if state not in FINAL_STATES}

    def _query_states(self) -> dict[str, str]:
        """Return Slurm's state for the key of each job that it still lists."""
        lines = _query_slurm(
            "squeue", "--me", "--all", "--noheader", "--array", "--states=all", "--format=%i|%T"
        )
        states = dict(line.partition("|")[::2] for line in lines)
        return {key: states[job_id] for key, job_id in self.ids.items() if job_id in states}

    def _wait_while_completing(self, jobs: Sequence[Job]) -> None:
        """Wait for the state after COMPLETING, which distinguishes a requeued job from a canceled one."""
        deadline = time.monotonic() + COMPLETING_TIMEOUT_SECONDS
        keys = {job.key for job in jobs if not job.is_done}
        while time.monotonic() < deadline:
            keys &= {key for key, state in self._query_states().items() if state == "COMPLETING"}
            if not keys:
                return
            time.sleep(POLL_SECONDS)

    def record_lost_jobs(self, jobs: Sequence[Job]) -> set[str]:
        """Record an error for each of `jobs` that Slurm ended without one. Return the keys still queued."""
        self._wait_while_completing(jobs)
        queued = self.list_queued_keys()
        for job in jobs:
            if job.key in self.ids and job.key not in queued and not job.is_done and not job.error:
                record_failure(
                    job,
                    f"Slurm ended it: canceled, or out of memory or time. "
                    f"See {job.get_log_path().resolve()}.",
                )
        return queued

    def submit_jobs(
        self, jobs: Sequence[Job], settings: dict[str, Any], device: str | None, max_running: int | None
    ) -> None:
        """Submit jobs as arrays, each of which waits for the arrays of its dependencies.

        Args:
            jobs: Each after its dependencies. Those that are queued or done are skipped.
            settings: From `parse_slurm_settings`.
            device: Of every job. Default: the best one on its node.
            max_running: The limit on an array's concurrent jobs. Default: 256.
        """
        queued = self.list_queued_keys()
        depths: dict[str, int] = {}
        jobs_by_depth = defaultdict(list)
        for job in jobs:
            if job.key not in queued and not job.is_done:
                depths[job.key] = max(
                    (depths[key] + 1 for key in job.dependencies if key in depths), default=0
                )
                jobs_by_depth[depths[job.key]].append(job)
        defaults = {
            "job_name": "flowsiege",
            "cpus_per_task": jobs[0].threads,
            "array_parallelism": max_running or 256,
        }
        if device != "cpu" and "gres" not in settings and self._has_gpus(settings.get("partition")):
            defaults["gpus_per_node"] = 1
        for _, level in sorted(jobs_by_depth.items()):
            for start in range(0, len(level), MAX_ARRAY_SIZE):
                array = level[start : start + MAX_ARRAY_SIZE]
                awaited_keys = {
                    key for job in array for key in job.dependencies if key in queued or key in depths
                }
                array_ids = ":".join(sorted({self.ids[key].partition("_")[0] for key in awaited_keys}))
                dependency = {"dependency": f"afterany:{array_ids}"} if array_ids else {}
                self._submit_array(array, defaults | settings | dependency, device)

    def _submit_array(self, jobs: Sequence[Job], settings: dict[str, Any], device: str | None) -> None:
        executor = submitit.SlurmExecutor(
            _link_without_patterns(self.directory), max_num_timeout=MAX_REQUEUES
        )
        executor.update_parameters(**settings, stderr_to_stdout=True, srun_args=["--open-mode=append"])
        for job in jobs:
            job.get_log_path("error").unlink(missing_ok=True)
        try:
            submitted = executor.map_array(
                _Task(), [job.model_dump_json() for job in jobs], [device] * len(jobs)
            )
        except FailedJobError as error:
            reason = " ".join(str(error).split())
            raise InputError(f"Slurm rejected the jobs: {reason} Check the [slurm] settings.") from error
        for job, slurm_job in zip(jobs, submitted, strict=True):
            self.ids[job.key] = slurm_job.job_id
            job.get_log_path().unlink(missing_ok=True)
            job.get_log_path().symlink_to(Path("..", "slurm", slurm_job.paths.stdout.name))
        write_bytes(self.ids_path, json.dumps(self.ids).encode())

    def wait_for_jobs(self) -> None:
        """Return when Slurm has ended every job."""
        interval = POLL_SECONDS
        while self.list_queued_keys():
            time.sleep(interval)
            interval = min(30, 1.1 * interval)

    @staticmethod
    def _has_gpus(partition: str | None) -> bool:
        lines = (line.partition("|") for line in _query_slurm("sinfo", "--noheader", "--format=%P|%G"))
        requested_names = str(partition).split(",")
        if not partition:  # sinfo marks the default partition with an asterisk
            return any("gpu" in gres for name, _, gres in lines if "*" in name)
        return any("gpu" in gres for name, _, gres in lines if name.rstrip("*") in requested_names)


def _link_without_patterns(directory: Path) -> Path:
    """Return a path to the absolute `directory` that sbatch, srun and submitit take literally.

    All three expand patterns such as %t, Slurm removes backslashes, and submitit has no escape syntax. Such
    a path gets a hidden symbolic link in its nearest literal ancestor, which the compute nodes also reach.
    """
    ancestor = Path(*takewhile(lambda part: not PATTERN_CHARACTERS.search(part), directory.parts))
    if ancestor == directory:
        return directory
    target = directory.relative_to(ancestor)
    link = ancestor / f".flowsiege-slurm-{hashlib.sha256(os.fsencode(target)).hexdigest()[:12]}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(target)
    except OSError as error:
        raise InputError(
            f"Slurm expands % and \\ in {directory}, and the link {link} that avoids this cannot be created: "
            f"{error.strerror}. Give an --out without these characters."
        ) from error
    return link


def _query_slurm(*command: str) -> list[str]:
    # Variables such as SQUEUE_PARTITION would hide jobs, which would then count as lost.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    process = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if process.returncode:
        raise InputError(
            f"{command[0]} failed: {' '.join(process.stderr.split())}. Try again when Slurm responds."
        )
    return process.stdout.split()
