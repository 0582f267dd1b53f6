"""Typed settings. Nothing here imports torch."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from flowsiege.errors import InputError, create_unknown_name_error

DEFAULT_MODEL = "flownetc-compact"


class Settings(BaseModel):
    """Typed, frozen settings whose validation errors are reported in one line."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def from_values(cls, **values: Any) -> Self:
        """Return the validated settings for `values`; raise InputError if one is invalid."""
        try:
            return cls(**values)
        except ValidationError as error:
            raise cls.convert_error(error) from None

    @classmethod
    def convert_error(cls, error: ValidationError) -> InputError:
        """Return the first failure in `error` as an InputError."""
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            return InputError(reason)
        name = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            return create_unknown_name_error("setting", name, cls.model_fields)
        if first["type"] == "missing":
            return InputError(f"The setting '{name}' is required.")
        return InputError(f"Bad {name} '{first['input']}': {reason[0].lower()}{reason[1:]}.")
