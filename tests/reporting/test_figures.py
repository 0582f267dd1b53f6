from itertools import pairwise

import pytest
from helpers import TinyNet

import flowsiege
from flowsiege.reporting.bars import draw_deviation_chart, draw_metric_chart
from flowsiege.reporting.page import render_figure, write_report
from flowsiege.runs.record import Example, Result
from flowsiege.structures.records import Row


def create_result(conditions):
    """Return a result with a clean row, and a row for each pair of attack and settings."""
    rows = [
        Row(
            defense="none",
            attack=attack,
            settings=settings,
            deviation=index,
            mine=-index,
            pairs=1,
            pairs_with_truth=0,
        )
        for index, (attack, settings) in enumerate([("none", {}), *conditions])
    ]
    return Result(
        command="patch",
        spec={"model": "net"},
        provenance={},
        rows=rows,
        summary={"metrics": {"mine": {"unit": "$^$", "higher_is_better": False}}},
        example=Example(id="0", flow_scale=1, deviation_scale=1),
    )


def test_a_figure_for_a_paper_embeds_truetype_fonts():
    result = flowsiege.evaluate(TinyNet(), patch="stripes:size=16", crop="64x128", limit=1, placements=1)
    pdf = (result.folder / "figures/deviation.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_each_threat_model_has_a_panel_also_without_random_pose_rows():
    result = create_result((attack, {"threat": name}) for name in ("_a", "$^$") for attack in ("noise", name))
    first, second = draw_deviation_chart(result).axes
    assert [[bar.get_height() for bar in axes.patches] for axes in (first, second)] == [[1, 2], [3, 4]]
    assert [text.get_text().strip() for text in first.get_legend().get_texts()] == ["noise", "_a"]
    first, second = draw_metric_chart(result, "mine").axes
    assert [bar.get_height() for bar in second.patches] == [0, -3, -4]
    assert second.get_ylabel().endswith("lower is better")
    assert "<h2>Patches" not in write_report(result).read_text()


@pytest.mark.parametrize("bar_count", [0, 7, 30])
def test_bars_do_not_overlap(bar_count):
    figure = draw_metric_chart(create_result(("pgd", {"epsilon": n}) for n in range(bar_count)), "mine")
    render_figure(figure)
    boxes = [bar.get_bbox() for bar in figure.axes[0].patches]
    assert len(boxes) == 1 + bar_count
    assert not any(first.overlaps(second) for first, second in pairwise(boxes))
