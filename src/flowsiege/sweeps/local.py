"""Running jobs on this machine, in long-lived worker processes."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from graphlib import TopologicalSorter

import psutil
import torch

from flowsiege._utils.devices import select_device
from flowsiege._utils.progress import log_message, track_progress
from flowsiege.sweeps.jobs import Job
from flowsiege.sweeps.worker import record_failure

MAX_CPU_WORKERS = 4


def list_default_devices(device: str | None) -> list[str]:
    """Return the device of each default worker; `device` is the requested one, or None for the best."""
    selected = select_device(device)
    if selected.type == "cuda" and selected.index is None:
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(selected)] * (min(MAX_CPU_WORKERS, count_cores()) if selected.type == "cpu" else 1)


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


class _Worker:
    """A subprocess, so that a crash fails one job only, and a script needs no `__main__` guard."""

    def __init__(self, device: str):
        self.device = device
        self.process: subprocess.Popen[bytes] | None = None

    def run_job(self, job: Job) -> None:
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "flowsiege.sweeps.worker", self.device],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": str(job.threads)},
                start_new_session=True,  # only the parent gets SIGINT, and then kills the worker
            )
        process = self.process
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(job.model_dump_json().encode() + b"\n")
            process.stdin.flush()
        if not process.stdout.readline():
            exit_status = process.wait()
            if self.process and not job.is_done and not job.error:
                record_failure(
                    job,
                    f"Its worker died (exit status {exit_status}), perhaps for lack of memory. "
                    f"See {job.get_log_path()}.",
                )

    def kill_process(self) -> None:
        process = self.process
        self.process = None  # tells `run_job` that the exit is no failure
        if process:
            process.kill()
            process.wait()


def run_locally(jobs: Sequence[Job], devices: Sequence[str], *, quiet: bool) -> None:
    """Run each job after its dependencies.

    Args:
        jobs: The unfinished jobs.
        devices: One for each worker.
        quiet: Whether to hide the progress.
    """
    jobs_by_key = {job.key: job for job in jobs}
    workers = [_Worker(device) for device in devices]
    order = TopologicalSorter(
        {job.key: [key for key in job.dependencies if key in jobs_by_key] for job in jobs}
    )
    order.prepare()
    idle_workers = workers[::-1]
    ready_keys: deque[str] = deque()
    running: dict[Future[None], tuple[_Worker, Job]] = {}
    with track_progress("Jobs", len(jobs), quiet=quiet) as advance, ThreadPoolExecutor(len(workers)) as pool:
        try:
            while order.is_active():
                ready_keys.extend(order.get_ready())
                while ready_keys and idle_workers:
                    worker = idle_workers.pop()
                    job = jobs_by_key[ready_keys.popleft()]
                    running[pool.submit(worker.run_job, job)] = worker, job
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    worker, job = running.pop(future)
                    idle_workers.append(worker)
                    order.done(job.key)
                    if job.error:
                        log_message(f"The job {job.key} failed: {job.error}", quiet=quiet)
                    advance()
        finally:
            for worker in workers:
                worker.kill_process()
