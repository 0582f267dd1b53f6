"""The `flowsiege` command: parse, call one function, print."""

import sys

from cyclopts import CycloptsError
from pydantic import ValidationError

from flowsiege._utils.messages import use_option_names
from flowsiege._utils.settings import Settings
from flowsiege.cli.commands import app
from flowsiege.errors import InputError


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` or `sys.argv`. Bad input exits with status 2 and one message."""
    with use_option_names():
        try:
            app(arguments)
        except (InputError, CycloptsError) as error:
            cause = error.__cause__
            if isinstance(error, CycloptsError) and isinstance(cause, ValidationError):
                error = Settings.convert_error(cause)
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            print("Interrupted. The same command resumes from any checkpoint.", file=sys.stderr)
            sys.exit(130)
