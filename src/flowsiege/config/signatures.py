"""The keyword signatures and the documentation of Python functions whose options are a config's fields."""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic.fields import FieldInfo

from flowsiege._utils.messages import format_message
from flowsiege._utils.settings import Settings
from flowsiege.config.fields import Fraction01, Hidden, OrObject, PatchSize, PathOrName, Size, UserPath

Function = TypeVar("Function", bound=Callable[..., Any])
# What Python takes for a type whose command-line form is narrower.
WIDENED_TYPES = {
    Size: "str | tuple[int, int]",
    PatchSize: "int | str | tuple[int, int]",
    Fraction01: "float | str",
    UserPath: "str | Path",
    PathOrName: "str | Path",
}
MAPPING_FIELDS = ("attacks", "metrics")


class _Annotation(str):
    """The source text of a type, which `help` shows without quotes."""

    __repr__ = str.__str__


def build_signature(
    config_type: type[Settings], returned: str, leading: Iterable[inspect.Parameter] = ()
) -> inspect.Signature:
    """Return a signature with a parameter for each option of `config_type`, after the `leading` ones.

    Args:
        config_type: Its field that `positional` names, if any, needs no keyword.
        returned: The source text of the return type.
        leading: The function's own parameters.
    """
    parameters = {parameter.name: parameter for parameter in leading}
    hints, positional = (
        get_type_hints(config_type, include_extras=True),
        getattr(config_type, "positional", None),
    )
    for name, info in _list_options(config_type).items():
        annotation = _format_type(hints[name])
        if name in MAPPING_FIELDS:
            annotation = f"Mapping[str, str | Callable[..., Any]] | {annotation}"
        kind = (
            inspect.Parameter.POSITIONAL_OR_KEYWORD if name == positional else inspect.Parameter.KEYWORD_ONLY
        )
        default = tuple(info.default) if isinstance(info.default, list) else info.default
        parameters.setdefault(
            name, inspect.Parameter(name, kind, default=default, annotation=_Annotation(annotation))
        )
    ordered = sorted(parameters.values(), key=lambda parameter: parameter.kind)
    return inspect.Signature(ordered, return_annotation=_Annotation(returned))


def describe_options(config_type: type[Settings]) -> str:
    """Return the lines of an Args section for the options of `config_type`."""
    lines = (
        f"{name}: {format_message(info.description or '')}"
        for name, info in _list_options(config_type).items()
    )
    return "\n".join(
        textwrap.fill(line, 100, initial_indent=4 * " ", subsequent_indent=8 * " ") for line in lines
    )


def expand_options(config_type: type[Settings]) -> Callable[[Function], Function]:
    """Return a decorator that shows the options of `config_type` in place of a function's `**options`."""

    def decorate_function(function: Function) -> Function:
        signature = inspect.signature(function)
        leading = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        returned = signature.return_annotation.__name__
        vars(function)["__signature__"] = build_signature(config_type, returned, leading)
        function.__doc__ = f"{inspect.getdoc(function)}\n{describe_options(config_type)}"
        return function

    return decorate_function


def _list_options(config_type: type[Settings]) -> dict[str, FieldInfo]:
    return {name: info for name, info in config_type.model_fields.items() if Hidden not in info.metadata}


def _join_types(types: Iterable[str]) -> str:
    """Return the union of `types`, without repeating a plain name."""
    return " | ".join(
        dict.fromkeys(name for text in types for name in ([text] if "[" in text else text.split(" | ")))
    )


def _format_type(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        base, *metadata = arguments
        widened = (
            text
            for kind, text in WIDENED_TYPES.items()
            if any(item is get_args(kind)[1] for item in metadata)
        )
        objects = [item.annotation for item in metadata if isinstance(item, OrObject)]
        return _join_types([next(widened, None) or _format_type(base), *objects])
    if origin in (Union, UnionType):
        return _join_types(map(_format_type, arguments))
    if origin is list:
        return f"Sequence[{_format_type(arguments[0])}] | {_format_type(arguments[0])}"
    return "None" if hint is type(None) else inspect.formatannotation(hint)
