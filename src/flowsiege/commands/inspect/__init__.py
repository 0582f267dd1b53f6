"""`flowsiege inspect`: what a patch does inside the network."""

from collections.abc import Iterator
from functools import partial

from flowsiege.commands.base import Command
from flowsiege.commands.inspect.features import analyze_features
from flowsiege.commands.inspect.inspector import LayerInspector
from flowsiege.commands.inspect.zero_flow import run_zero_flow_test
from flowsiege.commands.shared.data import open_evaluation_set
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.samples import evaluate_pairs
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.studies import InspectConfig
from flowsiege.errors import InputError
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.patches import encode_patch_file
from flowsiege.reporting.formatting import describe_extra_metrics, format_pixels
from flowsiege.runs.charts import Chart, Panel, Series
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.runs.tables import describe_defense
from flowsiege.structures.finding import Finding
from flowsiege.structures.records import Setting

MAX_PLACEMENTS = 2000  # over all pairs; the cost of the MMD is quadratic in them


def run_inspect(config: InspectConfig, setup: EvaluationSetup) -> Result:
    """Compare the features of the network in `setup` with and without its patch, as `config` says."""
    dataset, patch = open_evaluation_set(config), setup.components.patch
    assert patch is not None
    if (placement_count := len(dataset) * config.placements) > MAX_PLACEMENTS:
        raise InputError(
            f"inspect compares at most {MAX_PLACEMENTS:,} placements over all pairs, got "
            f"{placement_count:,}. Give --limit or --every."
        )
    inspector = LayerInspector(config, setup, patch)

    def measure_features(run: RunDirectory) -> ResultPart:
        run.write_artifact("patch", "patch.png", encode_patch_file(patch))
        return evaluate_pairs(
            run, dataset, inspector.evaluate_pair, setup.device, quiet=config.quiet, state=inspector.features
        )

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        analysis = analyze_features(inspector.features, setup.network.matching, config.seed)
        if inspector.replacements:
            analysis += ResultPart(charts=[_create_replacement_chart(result)])
        return analysis + run_zero_flow_test(run, setup, patch, dataset.read(0).size, config.seed)

    return execute_run(config, setup, dataset, measure_features, analyze_rows)


def _create_replacement_chart(result: Result) -> Chart:
    rows = [row for row in result.rows if row.attack != "none"]
    names: list[Setting] = [
        f"patch, with noise's\n{row.settings['replaced']}" if row.settings else row.attack for row in rows
    ]
    series = Series(name="patch", x=names, y=[row.deviation for row in rows])
    panel = Panel(kind="bars", y_label="Deviation (px)", series=[series])
    note = "Each layer's whole output is taken from a pass with a noise patch at the same pose."
    return Chart(name="replacement", title="Feature replacement", note=note, panels=[panel])


def build_inspect_findings(result: Result) -> Iterator[Finding]:
    """Yield the conclusions of `result` on the deviation, the feature replacement and the zero-flow test."""
    _, noise, patch, *replaced = result.rows
    create_finding = partial(Finding, defense=patch.defense)
    detail = f"A noise patch moves it by {format_pixels(noise.deviation)}."
    if result.summary["matching"]:
        before, after = (result.summary["mmd"][layer] for layer in result.summary["matching"])
        detail += (
            f" The features' discrepancy (MMD) is {before['patch']:.3f} before the correlation and "
            f"{after['patch']:.3f} after it; under noise, {before['noise']:.3f} and {after['noise']:.3f}."
        )
    yield create_finding(
        headline=f"The patch{describe_defense(patch.defense)} moves the flow by "
        f"{format_pixels(patch.deviation)}.",
        detail=detail + describe_extra_metrics(result, patch),
    )
    if replaced:
        lowest = min(replaced, key=lambda row: row["deviation"])
        deviations = (f"{format_pixels(row.deviation)} for {row.settings['replaced']}" for row in replaced)
        yield create_finding(
            headline=f"With {lowest.settings['replaced']} taken from a pass with noise, "
            f"{format_pixels(lowest.deviation)} remain.",
            detail=f"The remaining deviation is {', '.join(deviations)}.",
        )
    zero_flow = {attack: format_pixels(norm) for attack, norm in result.summary["zero_flow"].items()}
    yield create_finding(
        headline=f"Where nothing moves, the network estimates {zero_flow['patch']} of flow around the patch.",
        detail=f"It estimates {zero_flow['none']} without a patch, and {zero_flow['noise']} around a noise "
        "patch.",
    )


COMMAND = Command(InspectConfig, with_setup(run_inspect), build_inspect_findings)
