"""`Diagnostic`: a condition that limits how far a result can be trusted."""

from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class Diagnostic:
    """Code branches on `code` and `severity`; `message` is output only.

    Attributes:
        code: A stable identifier in kebab case, as listed in docs/results.md.
        severity: `error` if the run cannot be trusted, `warning` if a figure may mislead, otherwise `info`.
        message: The condition and its remedy, in complete sentences.
        defense: The label of the only defense that is affected, or None for the whole run.
    """

    code: str
    severity: Severity
    message: str
    defense: str | None = None

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)
