"""What the configs of all commands that keep a run directory share."""

from typing import Annotated, ClassVar

from cyclopts import Parameter
from pydantic import Field

from flowsiege._utils.settings import Settings
from flowsiege.config.fields import UserPath


class RunConfig(Settings):
    """The docstring of each subclass with a `command` is that command's summary."""

    command: ClassVar[str]
    positional: ClassVar[str] = "model"  # the one parameter of the Python function that needs no keyword
    # These do not change the result, so a run may resume with other values.
    incidental: ClassVar[set[str]] = {"out", "device", "quiet", "report"}

    seed: int = Field(0, ge=0, lt=2**63)
    """Seed of all randomness."""
    device: str | None = None
    """cpu, cuda, cuda:1, ... Default: the best one present."""
    out: UserPath | None = None
    """The run's directory. The same command resumes it; another never overwrites it. Default: in runs/."""
    quiet: bool = False
    """Show no progress."""
    report: Annotated[bool, Parameter(negative="--no-report")] = True
    """Write report.html and its figures."""
