"""Checking that a sweep's logs replace none of the user's files."""

from collections.abc import Iterable
from pathlib import Path

from flowsiege.io.outputs import OutputWriter, check_directory
from flowsiege.runs.comparison import FILE
from flowsiege.sweeps.jobs import Job


def check_job_files(out: Path, jobs: Iterable[Job], *, overwrite: bool) -> None:
    """Raise `InputError` if the logs of `jobs` cannot be written into the sweep directory `out`.

    Logs are appended to, so they have no recorded digest. In an existing sweep, a job's key identifies them.

    Args:
        out: The sweep's directory.
        jobs: All its jobs.
        overwrite: Whether files that flowsiege did not write may be replaced.
    """
    for name in "jobs", "logs", "slurm":
        check_directory(out / name)
    if not (out / FILE).exists():
        new_jobs = [job for job in jobs if not job.directory.exists()]
        logs = [job.get_log_path(suffix) for job in new_jobs for suffix in ("log", "error")]
        OutputWriter(overwrite=overwrite).check_paths(logs)
