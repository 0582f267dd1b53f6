from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import QUICK_OPTIONS, TinyNet, create_frames

import flowsiege
from flowsiege import InputError
from flowsiege.backends.base import CachedForward
from flowsiege.commands.transfer import resolve_transfer_config
from flowsiege.config.studies import TransferConfig
from flowsiege.evaluation.evaluator import Evaluator
from flowsiege.evaluation.position_search import compute_grid_shape, search_worst_cell
from flowsiege.metrics.discrepancy import compute_mmd
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.threat_models.base import render_attack

SMALL_OPTIONS = {"crop": "64x128", "limit": 1}
PATCH = "stripes:size=20"


def has_figures(result, *names):
    page = (result.folder / "report.html").read_text()
    return all(
        f'id="{name}"' in page and (result.folder / f"figures/{name}.pdf").read_bytes()[:4] == b"%PDF"
        for name in names
    )


@pytest.mark.parametrize(("area", "defense"), [("left-out", "none"), ("scored", "lgs")])
def test_map_cell_equals_evaluation_at_that_position(area, defense):
    settings = SMALL_OPTIONS | {"patch": PATCH, "patch_area": area, "defense": defense}
    result = flowsiege.locate(stride=20, **settings)
    sample, row = result.samples[-1], result.row(defense, "patch")
    expected = flowsiege.evaluate(position=(40, 60), **settings).row(defense, "patch")
    assert (sample.deviation_map[2][3], sample.epe_map[2][3]) == (expected.deviation, expected.epe)
    values = np.array(sample.deviation_map)
    assert values.shape == (3, 6)
    actual = row.best_deviation, row.median_deviation, row.deviation, row.worst_deviation
    assert actual == pytest.approx((values.min(), np.median(values), values.mean(), values.max()))
    assert result.cost.passes == 18 + 4  # and the control's search
    assert has_figures(result, "map", "worst")


def test_included_patch_area_counts_as_zero_motion():
    flow = ground_truth = torch.ones(1, 2, 1, 2)
    frame = torch.ones(1, 3, 1, 2)
    outside_patch = torch.tensor([[[True, False]]])
    cached = CachedForward(
        TinyNet(), flowsiege.Batch(frame, frame, ("a",), ground_truth, outside_patch), flow
    )
    attacked = AttackedBatch(frame, frame, outside_patch)
    (measurement,) = Evaluator(counts_patch_area=True).measure_flow(cached, attacked, flow)
    assert measurement.values["epe"] == pytest.approx(2**0.5 / 2)


def test_batched_placements_give_the_metrics_of_single_ones(monkeypatch):
    settings = SMALL_OPTIONS | {"patch": PATCH, "placements": 5, "motion": "random", "patch_area": "scored"}
    single = flowsiege.evaluate(out="single", **settings).rows[-1]
    batch_sizes = []

    def record_batch_size(threat_model, batch, parameters):
        batch_sizes.append(len(batch))
        return render_attack(threat_model, batch, parameters)

    def measure_in_batches(self, cached, *arguments):
        """Take the path of a GPU, which batches the draws."""
        frame1 = cached.clean.frame1.clone()
        frame1.__class__ = type("DeviceTensor", (torch.Tensor,), {"is_cpu": False})
        clean = replace(cached.clean, frame1=frame1)
        return measure_attack(self, CachedForward(cached.model, clean, cached.clean_flow), *arguments)

    measure_attack = Evaluator.measure_attack
    monkeypatch.setattr(Evaluator, "measure_attack", measure_in_batches)
    monkeypatch.setattr("flowsiege.evaluation.evaluator.MAX_BATCHED_PIXELS", 3 * 64 * 128)
    monkeypatch.setattr("flowsiege.evaluation.evaluator.render_attack", record_batch_size)
    batched = flowsiege.evaluate(out="batched", **settings).rows[-1]
    assert batch_sizes == [3, 2, 3, 2]
    assert (batched.deviation, batched.epe) == pytest.approx((single.deviation, single.epe), rel=1e-4)


def test_an_interrupted_map_repeats_no_position(interrupt_run):
    settings = SMALL_OPTIONS | {"patch": PATCH, "stride": 20}
    uninterrupted = flowsiege.locate(TinyNet(), out="uninterrupted", **settings)
    interrupt_run(lambda: flowsiege.locate(TinyNet(), out="resumed", **settings), 10)
    resumed = flowsiege.locate(TinyNet(), out="resumed", **settings)
    assert (resumed.samples, resumed.cost.passes) == (uninterrupted.samples, uninterrupted.cost.passes)


def test_grid_size_matches_schrodi_2022():
    assert [np.prod(compute_grid_shape((384, 1280), (side, side), 25)) for side in (102, 153)] == [576, 460]


@pytest.mark.parametrize("peak", [(0, 0), (5, 17), (11, 40)])
def test_search_finds_the_maximum_with_a_fifth_of_the_grid(peak):
    def evaluate_cells(cells):
        return [
            np.exp(-np.hypot(*np.subtract(cell, peak)) / 3) + 0.3 * np.sin(cell[1] / 4) ** 2 for cell in cells
        ]

    evaluated = search_worst_cell((12, 48), evaluate_cells)
    assert len(evaluated) == 115
    assert max(evaluated.values()) == max(evaluate_cells(list(np.ndindex(12, 48))))


def test_patterns_without_contrast_are_uniform_and_duplicates_are_evaluated_once():
    result = flowsiege.patterns(TinyNet(), studies=["contrast", "width"], size=40, **SMALL_OPTIONS)
    assert len(result.rows) == 2 + 9 + 5
    assert result.summary["contrast"]["black kept"]["1.0"] == result.summary["width"]["pattern"]["2"]
    black = flowsiege.locate(TinyNet(), patch=torch.zeros(3, 40, 40), stride=50, **SMALL_OPTIONS)
    assert result.summary["contrast"]["black kept"]["0.0"] == black.rows[-1].worst_deviation
    assert has_figures(result, "contrast", "width", "patches")


def test_transfer_matrix_equals_single_runs():
    result = flowsiege.transfer(["flownetc-compact", TinyNet(), "dis"], together=True, **QUICK_OPTIONS)
    (matrix,) = result.charts[0].panels
    assert (matrix.x[2], matrix.y) == ("dis", ["noise", "flownetc-compact", "TinyNet", "all at once"])
    assert matrix.values[1][0] == flowsiege.patch(**QUICK_OPTIONS).rows[-1].deviation
    ensemble = flowsiege.patch("dis", train_models=["flownetc-compact", TinyNet()], **QUICK_OPTIONS)
    assert matrix.values[3][2] == ensemble.rows[-1].deviation
    assert has_figures(result, "transfer", "growth-source-1")


def test_the_best_of_several_seeds_and_learning_rates_is_kept():
    result = flowsiege.patch(TinyNet(), seeds=2, rates=[1e-6, 0.2], **QUICK_OPTIONS | {"steps": 42})
    deviations = result.summary["validation_deviation"]
    assert (len(deviations), result.cost.steps) == (4, 42)
    assert result.charts[0].title == f"Growth of the {max(deviations, key=deviations.get)}"
    last = result.folder / result.artifacts[result.charts[0].panels[-1].picture]
    assert last.read_bytes() == (result.folder / "patch.png").read_bytes()
    assert [panel.title for panel in result.charts[0].panels][:3] == ["Step 0", "Step 4", "Step 8"]


@pytest.mark.parametrize("name", ["lgs", "ilp"])
def test_settings_map_cell_equals_evaluation_of_that_defense(name):
    settings = SMALL_OPTIONS | {"patch": PATCH, "placements": 2}
    result = flowsiege.tune(defense=name, thresholds=[0.9, 0.05], strengths=[2, 20], **settings)
    for threshold, strength in (0.05, 20), (0.9, 2):
        expected = flowsiege.evaluate(defense=f"{name}:threshold={threshold},strength={strength}", **settings)
        for row in expected.rows:
            cell = result.row(name, row.attack, threshold=threshold, strength=strength)
            assert (cell.epe, cell.deviation) == pytest.approx((row.epe, row.deviation), abs=1e-3)
    worst = {}
    for row in result.rows[3:]:
        worst[row.condition[2:]] = max(row.epe, worst.get(row.condition[2:], 0))
    assert worst[tuple(result.summary["best"].items())] == min(worst.values())
    assert has_figures(result, "settings")


def test_settings_with_equal_marks_share_a_pass():
    class CountingNet(TinyNet):
        call_count = 0

        def forward(self, frame1, frame2):
            CountingNet.call_count += 1
            return super().forward(frame1, frame2)

    def count_calls(strength_count):
        CountingNet.call_count = 0
        flowsiege.tune(
            CountingNet(), patch=PATCH, thresholds=[1], strengths=list(range(strength_count)), **SMALL_OPTIONS
        )
        return CountingNet.call_count

    assert count_calls(50) == count_calls(2)


def test_replacing_the_first_layer_gives_the_deviation_of_noise():
    result = flowsiege.inspect(patch=PATCH, replace=["conv1", "corr"], crop="64x128", limit=3)
    noise, patch = (result.row(attack=attack).deviation for attack in ("noise", "patch"))
    assert result.row(attack="patch", replaced="conv1").deviation == pytest.approx(noise)
    assert result.row(attack="patch", replaced="corr").deviation not in (noise, patch)
    assert {"conv3", "conv3, call 2", "corr", "predict_flow2"} <= result.summary["mmd"].keys()
    assert has_figures(result, "embeddings", "mmd", "replacement", "zero-flow")
    with pytest.raises(InputError, match="Did you mean 'corr'"):
        flowsiege.inspect(replace=["cor"])


@pytest.mark.parametrize("model", ["raft-small:iterations=2", "pwcnet", "spynet"])
def test_other_networks_can_be_inspected(monkeypatch, model):
    monkeypatch.setattr("flowsiege.reporting.page.write_report", lambda _: None)
    summary = flowsiege.inspect(model, weights="random", patch=PATCH, **SMALL_OPTIONS).summary
    assert all(summary["mmd"][layer]["patch"] > 0 for layer in summary["matching"] or summary["mmd"])


def test_mmd_in_closed_form():
    points = create_frames()[0][0, 0, :5]
    assert compute_mmd(points, points) == pytest.approx(0, abs=1e-12)
    expected = 10 - 2 * sum(np.exp(-1 / factor) for factor in (0.25, 0.5, 1, 2, 4))
    assert compute_mmd(points[:1], points[1:2]) == pytest.approx(expected)


def compute_mean_u(flow, inputs):
    return flow[:, 0].mean((1, 2))


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("locate", {"patch": PATCH, "stride": 200}),
        ("patterns", {"studies": ["shape"], "size": 20, "stride": 200}),
        ("transfer", QUICK_OPTIONS | {"models": [TinyNet(), TinyNet()], "steps": 1}),
        ("tune", {"patch": PATCH, "thresholds": [0.1], "strengths": [2], "placements": 2}),
        ("inspect", {"patch": PATCH, "replace": ["corr"], "placements": 2}),
        ("corrupt", {"corruptions": ["fog"], "severities": [1]}),
    ],
)
def test_custom_metrics_agree_with_saved_flows(command, options):
    run_study = getattr(flowsiege, command)
    result = run_study(
        defense="lgs",
        metrics={"mean_u": compute_mean_u},
        save=["flows", "poses", "frames"],
        report=False,
        **options | SMALL_OPTIONS,
    )
    for row, sample in zip(result.rows, result.samples, strict=True):
        tensors = result.load_tensors(sample)
        draw_count = 1 if sample.attack == "none" else options.get("placements", 1)
        assert tensors["frame1"].shape == (draw_count, 3, 64, 128)
        assert ("poses" in tensors) == (sample.attack != "none" and command != "corrupt")
        assert row["mean_u"] == pytest.approx(tensors["flow"][:, 0].mean().item(), abs=1e-4)
    assert result.findings[-1].defense == "lgs"


def test_tune_trains_a_patch_and_sorts_its_grid():
    options = QUICK_OPTIONS | {"report": False}
    result = flowsiege.tune(TinyNet(), thresholds=[0.2, 0.1, 0.2], strengths=[2], **options)
    assert result.spec["thresholds"] == [0.1, 0.2]
    assert [chart.name for chart in result.charts] == ["settings", "growth-none"]
    expected = flowsiege.patch(TinyNet(), **options).rows[-1].deviation
    assert result.row("none", "patch").deviation == pytest.approx(expected)


def test_tune_rejects_a_defense_without_threshold_and_strength():
    with pytest.raises(InputError, match="threshold and strength of defense 'jpeg'"):
        flowsiege.tune(defense="jpeg")


def test_transfer_takes_model_and_weights_from_the_first_of_models():
    config = resolve_transfer_config(TransferConfig(models=["pwcnet@random", "dis"]))
    assert (config.model, config.weights) == ("pwcnet", "random")
    assert resolve_transfer_config(config) == config


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"models": "dis"},
        {"models": TinyNet()},
        {"models": ["dis", "dis"]},
        {"models": ["dis", "pwcnet"], "model": "flownetc-compact"},
        {"models": ["dis", "pwcnet"], "weights": "random"},
    ],
)
def test_transfer_rejects_invalid_models(options):
    with pytest.raises(InputError, match="two or more"):
        flowsiege.transfer(**options)


def test_corrupt_evaluates_duplicate_conditions_once():
    result = flowsiege.corrupt(
        TinyNet(), corruptions=["fog", "snow", "fog"], severities=[3, 1, 3], report=False, **SMALL_OPTIONS
    )
    assert (result.spec["corruptions"], result.spec["severities"]) == (["fog", "snow"], [1, 3])
    assert len(result.samples) == 1 + 2 * 2
