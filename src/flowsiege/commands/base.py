"""The contract of a command. The command line, Python and sweeps all run it through `run_command`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Generic, TypeVar

from flowsiege.config.evaluation import EvaluationConfig
from flowsiege.reporting.judgments import withhold_judgments
from flowsiege.runs.record import Result
from flowsiege.structures.finding import Finding

Config = TypeVar("Config", bound=EvaluationConfig)


@dataclass(frozen=True)
class Command(Generic[Config]):
    """A command that keeps a run directory.

    Attributes:
        config_type: Its options.
        run: Does its work. Only a rank above 0 of a distributed run returns None.
        build_findings: Yields the conclusions from a result whose rows all have metrics.
        resolve_config: Fills in the defaults that depend on other options alone.
    """

    config_type: type[Config]
    run: Callable[[Config], Result | None]
    build_findings: Callable[[Result], Iterable[Finding]]
    resolve_config: Callable[[Config], Config] = lambda config: config


def get_command(name: str) -> Command[Any]:
    """Import and return the command `name`."""
    return import_module(f"flowsiege.commands.{name}").COMMAND


def run_command(name: str, **arguments: Any) -> Result | None:
    """Validate the `arguments` of the command `name`, run it, and write its report."""
    command = get_command(name)
    config = command.resolve_config(command.config_type.from_values(**arguments))
    result = command.run(config)
    if result and config.report:
        from flowsiege.reporting.page import write_report  # matplotlib is slow to import

        write_report(result)
    return result


def build_findings(result: Result) -> list[Finding]:
    """Return the findings of `result`, which must have its rows, samples and diagnostics."""
    findings = []
    if not result.is_trusted:
        findings.append(
            Finding(
                headline="Do not rely on these figures.",
                detail="The warnings say why.",
                outcome="inconclusive",
            )
        )
    if result.rows and all(row.deviation is not None for row in result.rows):
        findings += get_command(result.command).build_findings(result)
    elif result.command == "audit":
        findings += withhold_judgments(result)
    return findings
