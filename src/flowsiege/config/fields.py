"""The types of the configs' fields."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import AfterValidator, BeforeValidator, GetCoreSchemaHandler
from pydantic_core import core_schema

MIN_SIDE, MAX_SIDE = 16, 16384
MIN_PATCH_SIDE, MAX_PATCH_SIDE = 4, 2048


@dataclass(frozen=True)
class OrObject:
    """Marks a field that in Python also takes an object. It is not validated, and is stored by its name.

    Attributes:
        annotation: The object's type, as signatures show it.
    """

    annotation: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        def validate_plain(value: Any, validate: Callable[[Any], Any]) -> Any:
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            return validate(value) if is_plain(value) else value

        serialization = core_schema.plain_serializer_function_ser_schema(describe_argument)
        return core_schema.no_info_wrap_validator_function(
            validate_plain, handler(source), serialization=serialization
        )


@dataclass(frozen=True)
class NamedObject:
    """An entry of a dictionary of attacks or metrics."""

    name: str
    value: Any


def is_plain(value: Any) -> bool:
    """Return whether `value` could come from a command line or a sweep file."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return isinstance(value, str | int | float | Path | None)


def describe_argument(value: Any) -> Any:
    """Return a plain `value` unchanged, and the name of any other."""
    if is_plain(value):
        return value
    if isinstance(value, partial):
        return describe_argument(value.func)
    if type(value).__name__ == "Tensor":
        return "a tensor"
    name = getattr(value, "name", None) or getattr(value, "__name__", None)
    return name.strip("<>") if isinstance(name, str) else type(value).__name__


def _normalize_sides(value: Any, minimum: int, maximum: int, example: str) -> str:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*(\d+)\s*[xX×,]\s*(\d+)\s*", text)
    if not match or not all(minimum <= int(side) <= maximum for side in match.groups()):
        raise ValueError(f"give height x width, each from {minimum} to {maximum}, as in {example}")
    return "x".join(str(int(side)) for side in match.groups())


def _normalize_size(value: Any) -> str:
    return _normalize_sides(value, MIN_SIDE, MAX_SIDE, "320x1216")


def _normalize_patch_size(value: Any) -> int | str:
    text = f"{value:g}" if isinstance(value, float) else str(value).strip()
    if not re.fullmatch(r"-?\d+", text):
        return _normalize_sides(value, MIN_PATCH_SIDE, MAX_PATCH_SIDE, "60x120")
    if not MIN_PATCH_SIDE <= int(text) <= MAX_PATCH_SIDE:
        raise ValueError(f"give a diameter from {MIN_PATCH_SIDE} to {MAX_PATCH_SIDE} pixels")
    return int(text)


def _parse_fraction(value: Any) -> float:
    """Read 0.02 or 8/255."""
    numerator, slash, denominator = str(value).partition("/")
    try:
        fraction = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(
            "give a number with a decimal point, as in 0.02, or a fraction, as in 8/255"
        ) from None
    if fraction >= 1:
        raise ValueError(f"colors run from 0 to 1 here. For {fraction:g} gray levels, write {fraction:g}/255")
    if not fraction >= 0:
        raise ValueError("give 0 or more")
    return fraction


def _wrap_in_list(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{k}={v}" if isinstance(v, str) else NamedObject(str(k), v) for k, v in value.items()]
    if value is None or (isinstance(value, Iterable) and not isinstance(value, str) and not callable(value)):
        return value
    return [value]


def _join_box(value: Any) -> Any:
    return (
        ",".join(str(round(side) if isinstance(side, float) else side) for side in value)
        if isinstance(value, tuple | list)
        else value
    )


def parse_size(size: str) -> tuple[int, int]:
    """Return the height and width of a validated `size`."""
    height, width = size.split("x")
    return int(height), int(width)


Many = Parameter(consume_multiple=True)
Listed = BeforeValidator(_wrap_in_list)
Hidden = Parameter(parse=False)
AS_TYPED = Parameter(converter=lambda _, tokens: tokens[0].value)  # so that a fraction reaches its validator
ALL_AS_TYPED = Parameter(consume_multiple=True, converter=lambda _, tokens: [token.value for token in tokens])

Size = Annotated[str, BeforeValidator(_normalize_size)]
PatchSize = Annotated[int | str, BeforeValidator(_normalize_patch_size)]
Fraction01 = Annotated[float, BeforeValidator(_parse_fraction)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
PathOrName = Annotated[
    str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
]
ModelArgument = Annotated[str, OrObject("nn.Module")]
DefenseArgument = Annotated[
    str, OrObject("nn.Module | None"), BeforeValidator(lambda value: "none" if value is None else value)
]
DataArgument = Annotated[UserPath, OrObject("Pairs | Dataset[Any] | Sequence[Any]")]
TensorArgument = Annotated[str, OrObject("Path | Tensor")]
AreaArgument = Annotated[
    str, OrObject("Path | Tensor | tuple[int, int, int, int]"), BeforeValidator(_join_box)
]
FunctionArgument = Annotated[str, OrObject("Callable[..., Any]")]
ThreatArgument = Annotated[str, OrObject("ThreatModel")]
FunctionList = Annotated[list[FunctionArgument], Listed, Many]
