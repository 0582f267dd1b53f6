import csv
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import flowsiege
from flowsiege import InputError
from flowsiege.runs.record import Result
from flowsiege.structures.records import Row

HOSTILE = "=1+1 <script>alert(1)</script> 50% & \\input{x}_$"


def store_run(
    name, deviation, *, data="kitti", weights="a", defense="none", hashes=None, metric=None, unit="px", **spec
):
    rows = [
        Row(
            defense=defense.partition(":")[0],
            attack=attack,
            epe=1 + value,
            deviation=value,
            pairs=3,
            pairs_with_truth=3,
            **({metric: value / 1000} if metric else {}),
        )
        for attack, value in (("none", 0), ("patch", deviation))
    ]
    provenance = {"data_fingerprint": data, "weights_sha256": weights, "data": {"kind": "KITTI", "pairs": 3}}
    spec = {"model": "net", "seed": 0, "patch_area": "left-out", "size": 50, "defense": defense} | spec
    summary = {"metrics": {metric: {"unit": unit, "higher_is_better": True}}} if metric else {}
    provenance |= hashes or {}
    Result(
        command="patch",
        spec=spec,
        provenance=provenance,
        summary=summary,
        rows=rows,
        folder=Path("all", name),
    ).write_json()


def list_attacked_lines(**settings):
    return [line for line in flowsiege.report("all", **settings).rows if line.attack == "patch"]


def test_seeds_are_pooled_and_a_copied_run_counts_once():
    for seed, deviation in enumerate([2, 4, 9]):
        store_run(f"seed {seed}", deviation, seed=seed)
    shutil.copytree("all/seed 2", "all/copy")
    (line,) = list_attacked_lines()
    assert (line.seeds, line["deviation"]) == ([0, 1, 2], 5)
    assert line.spread["deviation"] == pytest.approx(13**0.5)


@pytest.mark.parametrize(
    "change", [{"patch_area": "scored"}, {"data": "sintel"}, {"crop": "64x64"}, {"mask": [0, 0, 9, 9]}]
)
def test_runs_whose_protocols_differ_are_not_pooled(change):
    store_run("one", 2)
    store_run("other", 4, seed=1, **change)
    comparison = flowsiege.report("all")
    assert [(line.protocol, len(line.seeds)) for line in comparison.rows] == [(0, 1), (0, 1), (1, 1), (1, 1)]
    assert f"differ in {next(iter(change))}. They are not pooled" in comparison.warnings[0]


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "b"},
        {"size": 100},
        {"defense": "lgs:strength=2"},
        {"region": [0, 0, 9, 9]},
        *({"hashes": {name: "b"}} for name in ("region_sha256", "shape_sha256", "components_sha256")),
    ],
)
def test_other_differences_get_lines_that_are_distinguishable(change):
    store_run("one", 2, defense="lgs:strength=10")
    store_run("other", 4, seed=1, **{"defense": "lgs:strength=10"} | change)
    first, second = list_attacked_lines()
    assert first.protocol == second.protocol
    assert (first.variant, first.defense) != (second.variant, second.defense)


def test_a_mask_is_identified_by_its_content():
    for seed, (file, digest) in enumerate(
        [("a.png", "1" * 64), ("moved.png", "1" * 64), ("a.png", "2" * 64)]
    ):
        store_run(str(seed), 2, seed=seed, mask=file, hashes={"mask_sha256": digest})
    assert [(line.protocol, line.seeds) for line in list_attacked_lines()] == [(0, [0, 1]), (1, [2])]
    assert flowsiege.report("all").protocols[1].endswith("mask a.png (222222)")


def test_a_run_without_newer_settings_is_pooled_with_one_that_has_their_defaults():
    store_run("old", 2)
    defaults = {
        "metrics": [],
        "threat": "random-pose",
        "threats": ["random-pose"],
        "region": None,
        "mask": None,
    }
    store_run("new", 4, seed=1, report=False, save=["flows"], **defaults)
    (line,) = list_attacked_lines()
    assert (line.seeds, line.variant) == ([0, 1], {"model": "net"})


@pytest.mark.parametrize(
    ("name", "csv_column", "latex_title"),
    [
        ("mine", "mine", "mine"),
        ("=a_%", "'=a_%", r"=a\_\%"),
        ("model", "metric_model", "model"),
        ("mean", "mean", "mean"),
    ],
)
def test_a_custom_metric_is_pooled_and_exported(name, csv_column, latex_title):
    for seed, deviation in enumerate([2, 4]):
        store_run(str(seed), deviation, seed=seed, metric=name)
    (line,) = list_attacked_lines(out="out")
    assert (line[name], line.spread[name]) == pytest.approx((0.003, 2**0.5 / 1000))
    with Path("out/report.csv").open(encoding="utf-8-sig", newline="") as file:
        *_, record = csv.DictReader(file)
    assert (record["model"], float(record[csv_column])) == ("net", line[name])
    latex = Path("out/report.tex").read_text()
    assert f"& {latex_title} (px)" in latex
    assert r"& 0.003 $\pm$ 0.00141" in latex
    page = Path("out/report.html").read_text()
    assert f"<button>{name} (px)</button>" in page
    assert "higher is better" in page


def test_a_custom_metric_may_be_missing_or_have_conflicting_units():
    store_run("a", 2, metric="mine", size=1)
    store_run("b", 2, metric="mine", unit="m", size=2)
    store_run("c", 2, size=3)
    assert [line["mine"] for line in list_attacked_lines()] == [0.002, 0.002, None]
    comparison = flowsiege.report("all")
    header, *_, last_line = comparison.build_table(0, brief=True)
    assert (header[-1], last_line[-1]) == ("mine", "–")
    assert comparison.warnings == ["The runs differ in the unit or direction of the metric mine."]


def test_users_text_stays_text_in_the_exports():
    store_run("one", 1 / 3, model=HOSTILE)
    flowsiege.report("all", out="out")
    with Path("out/report.csv").open(encoding="utf-8-sig", newline="") as file:
        *_, line = csv.DictReader(file)
    assert (line["model"], float(line["deviation"])) == ("'" + HOSTILE, 1 / 3)
    assert (
        r"50\% \& \textbackslash{}input\{x\}\_\$ & none & patch & 1 & 0.33"
        in Path("out/report.tex").read_text()
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_sorts_by_number_and_runs_no_users_text():
    for index, deviation in enumerate([9, 100, 20]):
        store_run(f"{index} <img src=x onerror=alert(1)>", deviation, model=f"{HOSTILE} {index}")
    file = flowsiege.report("all").files[0]
    events = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for event in "dialog", "pageerror", "requestfailed":
            page.on(event, lambda event_data: events.append(event_data))
        page.goto(file.absolute().as_uri())
        for expected in ["9.00", "20.00", "100.00"], ["100.00", "20.00", "9.00"]:
            page.get_by_role("button", name="Deviation (px)").click()
            cells = page.locator(".sortable td:nth-child(5)").all_inner_texts()
            assert [text for text in cells if text != "0.00"] == expected
        assert HOSTILE in page.locator(".sortable").inner_text()
    assert not events


def test_damaged_and_unfinished_runs_are_named_and_nothing_is_overwritten(run_cli):
    store_run("good", 2)
    store_run("bad", 2)
    Path("all/bad/result.json").write_text("{")
    Path("all/early").mkdir()
    Path("all/early/run.json").write_text("{}")
    status, out, _ = run_cli("report", "all", "--out", "table.tex")
    assert (status, "is damaged" in out, "early is not finished" in out) == (0, True, True)
    assert [file.name for file in Path().iterdir() if file.is_file()] == ["table.tex"]
    with pytest.raises(InputError, match="holds other results"):
        flowsiege.report("all", out="all/early")
    with pytest.raises(InputError, match="No finished run"):
        flowsiege.report("all/early")
