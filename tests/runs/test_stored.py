"""Runs of every released format keep opening. Never rewrite a directory in stored/; add one."""

import json
import shutil
from pathlib import Path

import pytest

import flowsiege
from flowsiege.reporting.page import write_report


@pytest.mark.parametrize(
    "directory", sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda f: f.name
)
def test_a_stored_run_opens_without_loss_and_can_be_reported(directory):
    stored = json.loads((directory / "result.json").read_text())
    result = flowsiege.load_result(shutil.copytree(directory, "run"))
    assert json.loads(result.to_json()) == stored
    page = write_report(result).read_text()
    deviation = f"{stored['rows'][-1]['deviation']:.2f}"
    assert f"<td>{deviation}" in page
    assert (f"{deviation} px" in page) == ("findings" in stored)
    assert flowsiege.report("run").rows[-1]["deviation"] == stored["rows"][-1]["deviation"]
    assert flowsiege.read_patch("run/patch.png").shape == (4, 16, 16)


@pytest.mark.parametrize(
    ("warning", "is_trusted"),
    [("Only 2 pair(s) were scored.", True), ("The figures cannot be trusted.", False)],
)
def test_a_warning_of_schema_1_keeps_its_severity(warning, is_trusted):
    file = shutil.copytree(Path(__file__).parent / "stored/schema-1", Path("run")) / "result.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"warnings": [warning]}))
    result = flowsiege.load_result("run")
    assert (result.warnings, result.is_trusted) == ([warning], is_trusted)
