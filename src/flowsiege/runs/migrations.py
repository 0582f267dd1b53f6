"""Reading the records of earlier schema versions."""

from typing import Any

FIELDS_ADDED_IN_SCHEMA_2 = {"diagnostics", "findings"}
_SCHEMA_1_ERROR_PHRASES = ("cannot be trusted", "timing only")


def migrate_result(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored`, the content of a result.json, with the fields of the current schema."""
    if stored["schema_version"] > 1:
        return stored
    return stored | {"diagnostics": [_convert_warning(text) for text in stored.get("warnings", [])]}


def _convert_warning(message: str) -> dict[str, str]:
    """Schema 1 recorded the severity of a warning only in its wording."""
    is_error = any(phrase in message for phrase in _SCHEMA_1_ERROR_PHRASES)
    return {"code": "unclassified", "severity": "error" if is_error else "warning", "message": message}
