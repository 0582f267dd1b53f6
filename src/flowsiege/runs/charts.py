"""Figures as data, so that a report can draw a study that it knows nothing about."""

from typing import Literal

from pydantic import BaseModel

from flowsiege.structures.records import Setting


class Series(BaseModel):
    """The values `y` over `x`, with their `name` in the legend."""

    name: str
    x: list[Setting]
    y: list[float | None]


class Panel(BaseModel):
    """`lines`, `bars` and `points` show series. `heat` and `map` show values by y and x.

    A `map` lies over its `picture`, with x and y in the pixels of a frame of `size`.
    """

    kind: Literal["lines", "bars", "points", "heat", "map", "picture"]
    title: str = ""
    x_label: str = ""
    y_label: str = ""
    series: list[Series] = []
    x: list[Setting] = []
    y: list[Setting] = []
    values: list[list[float | None]] = []
    unit: str = ""
    marked: tuple[int, int] | None = None  # row and column
    picture: str | None = None  # the name of an artifact
    size: tuple[int, int] | None = None


class Chart(BaseModel):
    """One figure. `name` names its PDF; its panels share one color scale."""

    name: str
    title: str
    note: str = ""
    columns: int = 1
    panels: list[Panel]
