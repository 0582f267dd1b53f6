import shutil
from pathlib import Path

import pytest

import flowsiege
from flowsiege import InputError
from flowsiege.reporting.comparison_page import check_free, write_record
from flowsiege.runs.comparison import Comparison
from flowsiege.runs.record import Result
from flowsiege.structures.records import Row

STORED = Path(__file__).parent / "stored/comparison"  # as written before pages had a manifest
NAMES = ["report.tex", "report.csv", "report.html", "figures/report-1.pdf"]


def store_run(deviation):
    rows = [
        Row(defense="none", attack=attack, epe=1 + value, deviation=value, pairs=3, pairs_with_truth=3)
        for attack, value in (("none", 0), ("patch", deviation))
    ]
    provenance = {"data_fingerprint": "kitti", "weights_sha256": "a", "data": {"kind": "KITTI", "pairs": 3}}
    spec = {"model": "net", "seed": 0, "patch_area": "left-out", "size": 50, "defense": "none"}
    Result(
        command="patch", spec=spec, provenance=provenance, rows=rows, folder=Path("runs/first")
    ).write_json()


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_raises_without_changes(function, name):
    before = read_tree()
    with pytest.raises(InputError, match=f"{name} would be lost"):
        function()
    assert read_tree() == before


def test_table_is_replaced_until_it_is_edited(run_cli):
    table = Path("table.tex")
    for deviation in 2, 7:
        store_run(deviation)
        flowsiege.report("runs", out=table)
        assert f"{deviation}.00" in table.read_text()
    table.write_text(table.read_text().replace("7.00", r"\textbf{7.00}"))
    assert_raises_without_changes(lambda: flowsiege.report("runs", out=table), table.name)
    assert run_cli("report", "runs", "--out", table, "--overwrite")[0] == 0
    assert "textbf" not in table.read_text()


def test_figure_beside_a_single_page_is_not_replaced():
    store_run(2)
    Path("figures").mkdir()
    Path("figures/paper-1.pdf").write_text("user data")
    assert_raises_without_changes(lambda: flowsiege.report("runs", out="paper.html"), "paper-1.pdf")


@pytest.mark.parametrize("has_manifest", [False, True])
def test_directory_without_records_is_replaced_except_for_edited_files(has_manifest):
    store_run(2)
    source = flowsiege.report("runs").files[0].parent if has_manifest else STORED
    shutil.rmtree("cache", ignore_errors=True)
    shutil.copytree(source, "out", copy_function=shutil.copyfile)
    store_run(7)
    for name in NAMES:
        path = Path("out", name)
        content = path.read_bytes()
        path.write_bytes(b"user data" if path.suffix == ".pdf" else content + b"% edit")
        assert_raises_without_changes(lambda: flowsiege.report("runs", out="out"), name)
        path.write_bytes(content)
    flowsiege.report("runs", out="out")
    assert "7.00" in Path("out/report.tex").read_text()


def test_sweep_that_was_interrupted_in_a_directory_without_records_resumes():
    out = Path(shutil.copytree(STORED, "out", copy_function=shutil.copyfile))
    for _ in range(2):
        check_free(out, "sweep.toml")
        write_record(Comparison(title="sweep", origin="sweep.toml"), out)


@pytest.mark.parametrize("name", [*NAMES, "logs/{key}.log", "logs/{key}.error"])
def test_sweep_raises_before_any_job_starts(name):
    Path("sweep.toml").write_text('command = "evaluate"\nlimit = 1\ncrop = "64x64"')
    if "{key}" in name:
        name = name.format(key=flowsiege.sweep("sweep.toml", dry_run=True, quiet=True).jobs[0].key)
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text("user data")
    assert_raises_without_changes(lambda: flowsiege.sweep("sweep.toml", out="out", quiet=True), name)
