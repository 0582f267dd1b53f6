"""`Finding`: one conclusion of a report."""

from typing import Any, Literal

from pydantic import BaseModel, computed_field

Outcome = Literal["helps", "harms", "no-difference", "inconclusive"]
ALL_THREATS = "all"


class Finding(BaseModel):
    """A measurement or a judgment of a defense.

    Attributes:
        headline: The conclusion, in one sentence.
        detail: Its evidence.
        defense: The label of the defense, or `none`.
        threat: The threat model; `all` in the one overall judgment of a defense.
        outcome: The judgment, or None if the finding is a measurement.
    """

    headline: str
    detail: str
    defense: str = "none"
    threat: str | None = None
    outcome: Outcome | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        """The headline, followed by the detail."""
        return f"{self.headline} {self.detail}"

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)
