"""Options of `flowsiege sweep` and `flowsiege reproduce`."""

from typing import Annotated, Literal

from pydantic import Field

from flowsiege._utils.settings import Settings
from flowsiege.config.fields import Listed, Many, UserPath


class SweepConfig(Settings):
    """Where and how a sweep runs."""

    out: UserPath | None = None
    """The sweep's directory. Default: the file's own setting, or runs/ and its name."""
    overwrite: bool = False
    """Also replace files that flowsiege did not write, or that were modified since. Never an input."""
    executor: Literal["local", "slurm"] = "local"
    """slurm submits job arrays and returns; the same command later collects, and submits what is missing."""
    workers: int | None = Field(None, ge=1, le=1024)
    """Concurrent jobs. Default: one per GPU, or up to four on the CPU; on Slurm, 256."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Threads of each job. Equal threads give equal rows."""
    device: str | None = None
    """cpu, cuda or cuda:N for every job. Default: the best ones present."""
    slurm: Annotated[list[str], Listed, Many] = Field([])
    """Slurm's settings, as in partition=gpu time=240 mem=32G. They replace the file's."""
    wait: bool = False
    """On Slurm, block until the jobs have ended."""
    dry_run: bool = False
    """List the jobs and estimate their time, and run none."""
    quiet: bool = False
    """Show no progress."""


class ReproduceConfig(SweepConfig):
    """The files that a reproduction reads."""

    data: UserPath | None = None
    """KITTI 2015."""
    train_data: UserPath | None = None
    """KITTI raw."""
    kitti2012: UserPath | None = None
    """KITTI 2012, for adversarial training."""
    weights: UserPath | None = None
    """A directory that holds the published checkpoints. Default: the cache."""
    download: bool = False
    """Download the published checkpoints that are missing."""
    quick: bool = False
    """Try the same path in a minute, on the bundled networks. That is no reproduction."""
