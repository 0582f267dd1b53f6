"""`Job`: what a worker receives. It holds settings and paths only."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from flowsiege._utils.files import read_text
from flowsiege.runs.comparison import get_job_directory


class Job(BaseModel):
    """One run of a sweep.

    Attributes:
        key: A prefix of the hash of its cache key; it names the job's directory and logs.
        command: The command's name.
        settings: The command's arguments.
        sweep_directory: Holds jobs/ and logs/.
        working_directory: Where relative paths start.
        sources: The keys of the jobs that write its patch, weights or perturbation, by that option.
        shards: The keys of the jobs that it merges.
        threads: Its thread count.
    """

    key: str
    command: str
    settings: dict[str, Any]
    sweep_directory: Path
    working_directory: Path
    sources: dict[str, str] = {}
    shards: list[str] = []
    threads: int = 1

    @property
    def directory(self) -> Path:
        """Its run directory."""
        return get_job_directory(self.sweep_directory, self.key)

    @property
    def dependencies(self) -> list[str]:
        """The keys of the jobs that must finish first."""
        return [*self.sources.values(), *self.shards]

    @property
    def is_done(self) -> bool:
        """Whether it has its result and its report, which a run writes last."""
        return (self.directory / "report.html").exists() and (self.directory / "result.json").exists()

    @property
    def error(self) -> str | None:
        """Why the last attempt failed, if it did."""
        path = self.get_log_path("error")
        return read_text(path) if path.exists() else None

    def get_log_path(self, suffix: str = "log") -> Path:
        """Return the path of its file in logs/ with `suffix`: log, error or lock."""
        return self.sweep_directory / "logs" / f"{self.key}.{suffix}"
