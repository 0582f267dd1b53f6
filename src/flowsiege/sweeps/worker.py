"""Executing one job, and the main loop of a local worker process."""

import os
import sys
import threading
import traceback
from contextlib import chdir
from queue import SimpleQueue

import cv2
import torch

from flowsiege._utils.files import write_bytes
from flowsiege._utils.plugins import describe_exception
from flowsiege.commands.base import run_command
from flowsiege.errors import InputError
from flowsiege.runs.comparison import get_job_directory
from flowsiege.runs.locking import hold_lock
from flowsiege.runs.record import load_result
from flowsiege.sweeps.jobs import Job


def execute_job(job: Job, device: str | None = None) -> bool:
    """Run `job` on `device`, and write its run directory or its error file.

    Returns:
        Whether this process may run further jobs; an unexpected error may have broken its CUDA context.
    """
    torch.set_num_threads(job.threads)
    cv2.setNumThreads(job.threads)
    # Wait for an earlier attempt that is still exiting, whose lock on the run directory would raise.
    with hold_lock(job.get_log_path("lock"), blocking=True):
        try:
            for key in job.dependencies:
                if not (get_job_directory(job.sweep_directory, key) / "result.json").exists():
                    raise InputError(f"It needs the job {key}, which did not finish.")
            artifacts = {option: _find_artifact(job, option) for option in job.sources}
            settings = {"device": device} | job.settings | artifacts
            shard_directories = [get_job_directory(job.sweep_directory, key) for key in job.shards]
            with chdir(job.working_directory):
                run_command(job.command, **settings, shard_directories=shard_directories, out=job.directory)
        except InputError as error:
            record_failure(job, str(error))
        except Exception as error:  # one job must not end the others
            traceback.print_exc()
            record_failure(job, f"{describe_exception(error)} See {job.get_log_path()}.")
            return False
    return True


def record_failure(job: Job, reason: str) -> None:
    """Write `reason` to the error file of `job`."""
    write_bytes(job.get_log_path("error"), reason.encode(errors="replace"))


def _find_artifact(job: Job, option: str) -> str:
    """Return the path of the file that an earlier job wrote for `option` of `job`."""
    result = load_result(get_job_directory(job.sweep_directory, job.sources[option]), brief=True)
    if not (file := result.artifacts.get(option) or result.summary.get(option)):
        raise InputError(f"The job {job.sources[option]} made no {option}.")
    return str(result.folder / file)


def serve_jobs(device: str | None) -> None:
    """Run on `device` the job on each line of standard input, and acknowledge it with an empty line."""
    requests: SimpleQueue[bytes] = SimpleQueue()
    response_descriptor = os.dup(1)

    def read_requests() -> None:
        for line in os.fdopen(os.dup(0), "rb"):
            requests.put(line)
        os._exit(0)  # the parent has exited, and no job may continue as an orphan

    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        job = Job.model_validate_json(requests.get())
        with job.get_log_path().open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        can_continue = execute_job(job, device)
        sys.stdout.flush()
        if not can_continue:
            os._exit(1)
        os.write(response_descriptor, b"\n")


if __name__ == "__main__":
    serve_jobs(sys.argv[1] or None)
