"""A comparison's table as CSV and LaTeX. Users' text stays text in both."""

import csv
import re
from collections.abc import Iterator
from io import StringIO
from typing import Any

from flowsiege.runs.comparison import UNTRUSTED_MARK, Comparison, list_metrics

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
    "\n": " ",
    "\r": " ",
    UNTRUSTED_MARK: r"$^\dagger$",
}


def format_csv(comparison: Comparison) -> str:
    """Return a line for each row of `comparison`, with unrounded means and standard deviations."""
    records = []
    for line in comparison.rows:
        record: dict[str, Any] = {"protocol": comparison.protocols[line.protocol], **line.variant}
        record |= {"defense": line.defense, "attack": line.attack}
        record |= {f"row_{key}" if key in record else key: value for key, value in line.settings.items()}
        if not line.trusted:
            record["warning"] = "cannot be trusted"
        records.append(record)
    keys = list(dict.fromkeys(key for record in records for key in record))
    metrics = list_metrics(comparison.rows)
    header = [*keys, "seed_count"]
    for name in metrics:
        column = name
        while column in header or f"{column}_std" in header:
            column = f"metric_{column}"
        header += [column, f"{column}_std"]
    text = StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, header))
    for record, line in zip(records, comparison.rows, strict=True):
        values = (statistic.get(name, "") for name in metrics for statistic in (line.mean, line.spread))
        writer.writerow([*(_escape_formula(record.get(key, "")) for key in keys), len(line.seeds), *values])
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """A spreadsheet would evaluate text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value) else value


def format_latex(comparison: Comparison) -> str:
    """Return a `tabular` for each protocol of `comparison`, and one for any published values."""
    lines = [r"% Needs \usepackage{booktabs}. Mean and standard deviation over seeds."]
    lines += map(_format_comment, (comparison.title, *comparison.notes, *comparison.warnings))
    for protocol, description in enumerate(comparison.protocols):
        groups = [(line.variant, line.defense) for line in comparison.list_lines(protocol)]
        rule_indices = [index for index in range(1, len(groups)) if groups[index] != groups[index - 1]]
        _, _, metrics = comparison.list_columns(protocol)
        lines += ["", _format_comment(description)]
        lines += _format_tabular(comparison.build_table(protocol), 1 + len(metrics), rule_indices)
    if figures := [[figure.label, figure.published, figure.ours] for figure in comparison.published]:
        lines += ["", *_format_tabular([["Figure", "Published", "Here"], *figures], 2, [])]
    return "\n".join(lines) + "\n"


def _format_comment(text: str) -> str:
    return f"% {' '.join(text.split())}"


def _format_tabular(table: list[list[str]], numeric_count: int, rule_indices: list[int]) -> Iterator[str]:
    """Right-align the last `numeric_count` columns, with a rule before the body lines at `rule_indices`."""
    header, *body = (
        " & ".join(cell.translate(str.maketrans(LATEX_ESCAPES)) for cell in line) + r" \\" for line in table
    )
    columns = "l" * (len(table[0]) - numeric_count) + "r" * numeric_count
    yield from (rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header)
    ruled = {0, *rule_indices} if len(rule_indices) < len(body) - 1 else {0}
    for index, line in enumerate(body):
        if index in ruled:
            yield r"\midrule"
        yield line
    yield from (r"\bottomrule", r"\end{tabular}")
