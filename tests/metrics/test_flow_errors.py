import numpy as np
import pytest
import scipy.stats
import torch

from flowsiege import AttackedBatch, Batch, FlowInputs, InputError, Metric, metrics
from flowsiege.backends import CachedForward
from flowsiege.evaluation.aggregation import aggregate_samples
from flowsiege.evaluation.evaluator import Evaluator
from flowsiege.metrics.intervals import compute_mean_and_margin
from flowsiege.structures.records import Sample

ALL_PIXELS = torch.ones(1, 1, 2, dtype=torch.bool)


def create_flow(*vectors):
    return torch.tensor(vectors).float().T[None, :, None]


def compute_metrics(flow, ground_truth, valid=ALL_PIXELS, mask=ALL_PIXELS):
    cached = CachedForward(None, Batch(flow, flow, ("a",), ground_truth, valid), -flow)
    return Evaluator().measure_flow(cached, AttackedBatch(flow, flow, mask), flow)[0].values


def test_closed_forms():
    actual = compute_metrics(create_flow((3, 4), (3, 4)), create_flow((0, 0), (0, 0)))
    expected = {
        "epe": 5,
        "squared_error": 25,
        "fl": 100,
        "angular_error": np.degrees(np.arctan(5)),
        "truth_cosine": 0,
        "deviation": 10,
        "deviation_squared": 100,
        "cosine": -1,
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_an_outlier_exceeds_both_three_pixels_and_five_percent():
    assert compute_metrics(create_flow((104, 0), (2, 0)), create_flow((100, 0), (0, 0)))["fl"] == 0
    assert compute_metrics(create_flow((106, 0), (2, 0)), create_flow((100, 0), (0, 0)))["fl"] == 50


def test_invalid_and_covered_pixels_are_excluded():
    flow, ground_truth, first = (
        create_flow((1, 0), (9, 0)),
        create_flow((0, 0), (0, 0)),
        torch.tensor([[[True, False]]]),
    )
    assert (
        compute_metrics(flow, ground_truth, valid=first)["epe"]
        == compute_metrics(flow, ground_truth, mask=first)["epe"]
        == 1
    )
    assert "epe" not in compute_metrics(flow, ground_truth, valid=first, mask=~first)


def test_epe_is_averaged_per_pair_and_outliers_are_pooled():
    common = {"defense": "none", "attack": "none", "pixels": 1000, "deviation": 0}
    (row,) = aggregate_samples(
        [
            Sample(id="a", valid_pixels=10, epe=10, fl=100, **common),
            Sample(id="b", valid_pixels=1000, epe=0, fl=0, **common),
            Sample(id="c", valid_pixels=0, **common),
        ]
    )
    assert (row.epe, row.pairs, row.pairs_with_truth) == (5, 3, 2)
    assert row.fl == pytest.approx(100 * 10 / 1010)


def test_interval_is_students():
    values = [1.0, 4.0, 2.5, 7.0]
    mean, margin = compute_mean_and_margin(values)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(tuple(expected))
    assert compute_mean_and_margin([3.0]) == (3, None)


@pytest.mark.parametrize("metric", metrics.METRICS.values(), ids=metrics.METRICS)
def test_a_samples_metric_does_not_depend_on_its_batch(metric):
    flow, clean_flow, ground_truth, target = 5 * torch.randn(4, 3, 2, 6, 8)
    mask, valid = torch.rand(2, 3, 6, 8) > 0.3
    tensors = clean_flow, mask, ground_truth, valid, target
    values = metric(flow, FlowInputs(*tensors))
    assert values.shape == (3,)
    torch.testing.assert_close(values[1:2], metric(flow[1:2], FlowInputs(*(t[1:2] for t in tensors))))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (metrics.epe, "needs inputs.ground_truth"),
        (metrics.target_distance, "needs inputs.target"),
        (Metric("scalar", lambda flow, inputs: flow.mean()), "one value per sample"),
    ],
)
def test_a_missing_input_or_a_wrong_shape_raises(metric, message):
    flow = create_flow((1, 0), (2, 0))
    with pytest.raises(InputError, match=message):
        metric(flow, FlowInputs(flow, ALL_PIXELS))
