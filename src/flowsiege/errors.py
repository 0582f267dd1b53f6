"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches

from flowsiege._utils.messages import format_message


class InputError(ValueError):
    """An invalid argument or file.

    Args:
        message: The cause and its remedy. Outside the command line, options appear as Python's parameters.
    """

    def __init__(self, message: str):
        super().__init__(format_message(message))


def create_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for an unknown `name` of a `kind`, with the nearest of the `known` names."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return InputError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(choices)}.")
