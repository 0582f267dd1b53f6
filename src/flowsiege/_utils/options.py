"""Names with settings, as in `lgs:block=15,threshold=0.1`."""

import re
from typing import Any

from flowsiege.errors import InputError


def split_options(text: str, *, keep_case: bool = False) -> tuple[str, dict[str, str]]:
    """Return the lowercase name before the colon of `text`, and its settings; `keep_case` applies to keys."""
    name, _, rest = text.partition(":")
    options: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise InputError(
                f"Cannot read '{item}' in '{text}'. Write NAME:KEY=VALUE,KEY=VALUE, with decimal points."
            )
        key = key if keep_case else key.lower()
        if key in options:
            raise InputError(f"'{text}' sets {key} twice. Keep one.")
        options[key] = value
    return name.strip().lower(), options


def split_label(text: str) -> tuple[str | None, str]:
    """Return the label of `text` of the form [LABEL=]REFERENCE, or None, and the rest."""
    match = re.fullmatch(r"([^=:/\\]+)=(.+)", text)
    return (match[1].strip(), match[2]) if match else (None, text)


def split_reference(text: str) -> tuple[str | None, dict[str, str]]:
    """Return the `module:callable` in `text` (None for a plain name) and the settings after it."""
    match = re.fullmatch(r"([\w.]+|.+\.py):([^\W\d][\w.]*)(:.*)?", text.strip())
    if not match:
        return None, {}
    _, options = split_options(match[3] or "", keep_case=True)
    return f"{match[1]}:{match[2]}", options


def format_options(name: str, options: dict[str, Any]) -> str:
    """Return `name` with its `options`; the inverse of `split_options`."""
    return f"{name}:" + ",".join(f"{key}={value}" for key, value in options.items()) if options else name
