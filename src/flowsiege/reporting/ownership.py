"""Recognizing an unmodified comparison from its own files, where `io.outputs` has no record of them.

That is so for a directory from another machine, and for one whose page was written without a manifest.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from flowsiege._utils.files import read_bytes
from flowsiege.reporting.exports import format_csv, format_latex
from flowsiege.runs.comparison import FILE, Comparison, load_comparison

MANIFEST_PREFIX = b"\n<!-- flowsiege manifest: "
PAGE_SIGNATURE = "run(s). ± is the standard deviation over seeds.</p>".encode()
FORMER_EPE_TITLE = re.compile(rb"& Error(?=( at worst)? \(px\))")
MAX_RENDER_SECONDS = 300  # between comparison.json and the last file of a page without a manifest


def render_table(comparison: Comparison, suffix: str) -> bytes:
    """Return the content of the table file of `comparison` with this `suffix`, .csv or .tex."""
    if suffix.lower() == ".csv":
        return format_csv(comparison).encode("utf-8-sig", errors="replace")  # Excel needs the byte order mark
    return format_latex(comparison).encode(errors="replace")


def is_same_table(stored: bytes, rendered: bytes) -> bool:
    """Return whether the `stored` table file equals the `rendered` one, apart from former column titles."""
    return stored == rendered or FORMER_EPE_TITLE.sub(b"& EPE", stored) == rendered


def append_manifest(page: bytes, siblings: Mapping[Path, bytes]) -> bytes:
    """Return the HTML `page` with a final comment that lists its digest and those of `siblings`."""
    digests = b" ".join(map(_compute_digest, [page, *siblings.values()]))
    return page + MANIFEST_PREFIX + digests + b" -->\n"


def find_unmodified_files(page_path: Path, candidates: list[Path]) -> list[Path]:
    """Return the files among `candidates` that are as flowsiege wrote them with the page `page_path`."""
    contents = {path: read_bytes(path) for path in candidates if path.is_file() and not path.is_symlink()}
    page, has_manifest, manifest = contents.get(page_path, b"").partition(MANIFEST_PREFIX)
    unmodified = []
    if has_manifest:
        if re.fullmatch(rb"[0-9a-f ]+-->\n", manifest):
            contents[page_path] = page
        unmodified = [path for path, content in contents.items() if _compute_digest(content) in manifest]
    record_path = page_path.with_name(FILE)
    if record_path in contents:
        comparison = load_comparison(record_path.parent)
        if not has_manifest:
            return _find_without_manifest(comparison, contents, page_path)
        if _is_outline(comparison):
            unmodified.append(record_path)
    return unmodified


def _find_without_manifest(
    comparison: Comparison, contents: dict[Path, bytes], page_path: Path
) -> list[Path]:
    """Tables are rendered again and compared. Pages and figures go by signature and modification time."""
    record_path = page_path.with_name(FILE)
    record_time = record_path.stat().st_mtime
    has_page = PAGE_SIGNATURE in contents.get(page_path, b"")

    def is_unmodified(path: Path, content: bytes) -> bool:
        delay = path.stat().st_mtime - record_time
        match path.suffix:
            case ".csv" | ".tex":
                is_earlier_table = has_page and _is_outline(comparison) and delay <= 0
                return is_earlier_table or is_same_table(content, render_table(comparison, path.suffix))
            case ".html":
                is_complete = content.rstrip().endswith(b"</html>")
                return has_page and is_complete and delay <= MAX_RENDER_SECONDS
            case ".pdf":
                is_matplotlib = b"Matplotlib pdf backend" in content and b"/CreationDate" not in content
                return has_page and is_matplotlib and delay <= MAX_RENDER_SECONDS
        return path == record_path

    return [path for path, content in contents.items() if is_unmodified(path, content)]


def _is_outline(comparison: Comparison) -> bool:
    """Return whether this is the record that a sweep writes at its start, beside the earlier tables."""
    return bool(comparison.jobs) and all(job.status == "missing" for job in comparison.jobs)


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
