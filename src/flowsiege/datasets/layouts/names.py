"""Parsing frame names into text and numeric fields: indices, timestamps and date-times."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

_SUBSECOND = r"(?:\d{9}|\d{6}|\d{3})(?!\d)"
_DATE_TIME = (
    r"(?<!\d)(?:(?P<year>(?:19|20)\d\d)[-_.]?(?P<month>0[1-9]|1[0-2])[-_.]?(?P<day>[0-2]\d|3[01])"
    r"(?: at |[-_t ]{0,2})|(?=\d\d[-_.:h]\d\d[-_.:m]\d))"
    r"(?P<hour>[01]\d|2[0-3])[-_.:h]?(?P<minute>[0-5]\d)"
    rf"(?:[-_.:m]?(?P<second>[0-5]\d)(?P<subsecond>\.\d+|[-_]?{_SUBSECOND})?|(?![-_.:m]\d))(?!\d)"
)
_UNIX_TIME = rf"(?P<unix_time>1\d{{9}}[-_]{_SUBSECOND})"  # seconds and nanoseconds, as ROS stores them
_SCIENTIFIC = r"(?:\d+\.\d+|(?<![0-9a-f])\d)e[-+]?\d{1,2}(?![0-9a-f])"


@dataclass(frozen=True, slots=True)
class Field:
    """One number in a name. `prefix` is the text since the previous field; a date-time is in seconds."""

    prefix: str
    text: str
    value: Decimal
    is_date_time: bool = False

    @property
    def is_timestamp(self) -> bool:
        """True for a date-time, and for Unix time in any unit."""
        return self.is_date_time or self.value >= 10**9


@dataclass(frozen=True, slots=True)
class FrameName:
    """A file's stem, split into numeric `fields` and the `suffix` after the last of them."""

    stem: str
    fields: tuple[Field, ...]
    suffix: str

    @property
    def template(self) -> tuple[str, ...]:
        """The text around the fields."""
        return *(field.prefix for field in self.fields), self.suffix

    def format_pattern(self, index: int) -> str:
        """Return the name with `#` for the field at `index`."""
        parts = [field.prefix + ("#" if i == index else field.text) for i, field in enumerate(self.fields)]
        return "".join(parts) + self.suffix


def parse_names(stems: Sequence[str]) -> list[FrameName]:
    """Parse the `stems` of one directory together, since one name alone is often ambiguous."""
    number = _build_number_pattern(stems)
    without_date_time = re.compile(f"{_UNIX_TIME}|{number}", re.ASCII)
    with_date_time = re.compile(f"{_DATE_TIME}|{_UNIX_TIME}|{number}", re.ASCII)
    # An index can resemble a date-time by chance, but not in every name of one shape.
    shapes = [re.sub(r"\d", "0", stem) for stem in stems]
    other_shapes = {
        shape for shape, stem in zip(shapes, stems, strict=True) if not re.search(_DATE_TIME, stem.casefold())
    }
    return [
        _parse_name(stem, without_date_time if shape in other_shapes else with_date_time)
        for shape, stem in zip(shapes, stems, strict=True)
    ]


def _build_number_pattern(stems: Sequence[str]) -> str:
    """Return the regular expression of a number, given how `stems` use dots and hyphens."""
    fractions = {fraction for stem in stems for fraction in re.findall(r"(?<=\d\.)\d+", stem)}
    # In take1.9, take1.10 the dot is a separator: a decimal of variable width has no trailing zero.
    has_separator_dot = (
        len({len(fraction) for fraction in fractions}) > 1
        and any(re.fullmatch(r"\d+0", fraction) for fraction in fractions)
        and not any(re.match(r"0\d", fraction) for fraction in fractions)
    )
    digits = r"\d+" if has_separator_dot else r"\d+(?:\.\d+)?"
    number = f"(?:{_SCIENTIFIC}|{digits})"
    # In -001, -002 and clip_-001, clip_-002 the hyphen is a separator.
    is_always_signed = all(re.search(r"(?<![^-_=( ])-\d", stem) for stem in stems)
    if is_always_signed and any(re.search(r"-0\d+$", stem) for stem in stems):
        return number
    # After a letter, a hyphen is a separator (frame-1), unless t0.0 shows that t-0.1 is negative.
    starts = (re.match(r"(\D*[a-z])\+?(?:\d+\.\d|0+(?!\d))", stem.casefold()) for stem in stems)
    prefixes = sorted({start[1] for start in starts if start})
    contexts = ["(?<![^-_=( ])", *(f"(?<=^{re.escape(prefix)})" for prefix in prefixes if len(prefixes) == 1)]
    return f"(?:(?:{'|'.join(contexts)})[-+])?{number}"


def _parse_name(stem: str, pattern: re.Pattern[str]) -> FrameName:
    text, fields, end = stem.casefold(), [], 0
    for match in pattern.finditer(text):
        is_date_time = bool(match.groupdict().get("hour"))
        if is_date_time:
            value = _convert_to_seconds(match)
        elif match["unix_time"]:
            value = Decimal(re.sub("[-_]", ".", match[0]))
        else:
            value = Decimal(match[0])
        fields.append(Field(text[end : match.start()], match[0], value, is_date_time))
        end = match.end()
    return FrameName(stem, tuple(fields), text[end:])


def _convert_to_seconds(match: re.Match[str]) -> Decimal:
    days = 0
    if match["year"]:
        days = date(int(match["year"]), int(match["month"]), 1).toordinal() + int(match["day"])
    seconds = ((days * 24 + int(match["hour"])) * 60 + int(match["minute"])) * 60 + int(match["second"] or 0)
    return Decimal(f"{seconds}.{(match['subsecond'] or '0').lstrip('._-')}")


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`: frame01_gtFine gives frame, gt and fine."""
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
