from flowsiege.runs.record import Result
from flowsiege.runs.tables import Rows
from flowsiege.structures.records import Row


def test_a_custom_metric_has_a_column_with_its_unit():
    common = {"defense": "none", "epe": 1, "pairs": 2, "pairs_with_truth": 2}
    rows = [
        Row(attack="none", **common),
        Row(attack="patch", intervals={"<b>": (0.001, 0.004)}, **{"<b>": 0.0025}, **common),
    ]
    assert Rows(rows).build_table() == [
        ["Defense", "Attack", "EPE (px)", "<b>"],
        ["none", "none", "1.00", "–"],
        ["none", "patch", "1.00", "0.0025 ± 0.0015"],
    ]
    summary = {"metrics": {"<b>": {"unit": "m", "higher_is_better": False}}}
    result = Result(command="patch", spec={}, provenance={}, rows=rows, summary=summary)
    assert "<th>&lt;b&gt; (m)</th>" in result._repr_html_()
