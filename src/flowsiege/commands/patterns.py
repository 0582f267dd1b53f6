"""`flowsiege patterns`: what makes a handcrafted patch effective (Schrodi et al. 2022, figures 3 to 6)."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from flowsiege.attacks.patterns import create_pattern
from flowsiege.commands.base import Command
from flowsiege.commands.shared.data import open_evaluation_set
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.images import create_patch_panel
from flowsiege.commands.shared.position_maps import GridPatch, evaluate_position_maps
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.studies import PatternsConfig
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.patches import round_to_8_bits
from flowsiege.reporting.formatting import describe_extra_metrics, format_pixels
from flowsiege.runs.charts import Chart, Panel, Series
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.runs.tables import describe_defense
from flowsiege.structures.finding import Finding
from flowsiege.structures.records import Setting

COLOR_PAIRS = {
    "white, black": "",
    "green, white": "first=lime,second=white",
    "red, black": "first=red",
    "red, blue": "first=red,second=blue",
    "green, violet": "first=#b3cc1a,second=#990099",
    "orange, violet": "first=#e6b34d,second=#cc1acc",
}
CONTRASTS = (0.0, 0.25, 0.5, 0.75, 1.0)
STRIPE_WIDTHS = (1, 2, 4, 8, 16, 32)  # pixels
STRIPE_ANGLES = range(0, 91, 15)  # degrees


class _Study(NamedTuple):
    x_label: str
    series: dict[str, dict[Setting, str]]  # the pattern, by the name of the series and then by x


def _format_gray(level: float) -> str:
    return "#" + 3 * f"{round(255 * level):02x}"


STUDIES = {
    "shape": _Study("Pattern", {"pattern": {"stripes": "stripes:", "checkerboard": "checkerboard:"}}),
    "contrast": _Study(
        "Contrast",
        {
            "black kept": {level: f"stripes:first={_format_gray(level)}" for level in CONTRASTS},
            "white kept": {level: f"stripes:second={_format_gray(1 - level)}" for level in CONTRASTS},
        },
    ),
    "colours": _Study(
        "Color pair", {"pattern": {name: f"stripes:{colors}" for name, colors in COLOR_PAIRS.items()}}
    ),
    "width": _Study(
        "Stripe width (px)", {"pattern": {width: f"stripes:width={width}" for width in STRIPE_WIDTHS}}
    ),
    "angle": _Study(
        "Angle from vertical (°)", {"pattern": {angle: f"stripes:angle={angle}" for angle in STRIPE_ANGLES}}
    ),
}


def run_patterns(config: PatternsConfig, setup: EvaluationSetup) -> Result:
    """Evaluate the patterns of the studies of `config`, and a noise control, on the target of `setup`."""
    dataset = open_evaluation_set(config)
    distinct_patches, patches_by_pattern = _create_patches(config, setup.device)

    def measure_patterns(run: RunDirectory) -> ResultPart:
        evaluated = evaluate_position_maps(run, config, setup, dataset, distinct_patches)
        omitted = {"deviation_map": None, "epe_map": None}
        samples = [sample.model_copy(update=omitted) for sample in evaluated.samples]
        return ResultPart(samples=samples, cost=evaluated.cost)

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        label = setup.targets[0].label
        noise_deviation = result.row(label, "noise").worst_deviation
        deviations = {
            pattern: result.row(label, item.attack, **item.settings).worst_deviation
            for pattern, item in patches_by_pattern.items()
        }
        analysis = ResultPart()
        for name in dict.fromkeys(config.studies):
            analysis += _summarize_study(name, deviations, noise_deviation)
        return analysis + ResultPart(charts=[_create_patches_chart(run, distinct_patches)])

    patch_size = config.size, config.size
    return execute_run(config, setup, dataset, measure_patterns, analyze_rows, patch_size=patch_size)


def _create_patches(
    config: PatternsConfig, device: torch.device
) -> tuple[list[GridPatch], dict[str, GridPatch]]:
    """Return the distinct patches, noise first, and each pattern's; studies share the default stripes."""
    patterns = [f"noise:seed={config.seed}"]
    for name in config.studies:
        for patterns_by_x in STUDIES[name].series.values():
            patterns += patterns_by_x.values()
    by_content: dict[bytes, GridPatch] = {}
    by_pattern = {}
    for pattern in patterns:
        patch = round_to_8_bits(create_pattern(f"{pattern},size={config.size}"))
        attack, _, options = pattern.partition(":")
        settings: dict[str, Setting] = {"pattern": "" if attack == "noise" else options}
        item = GridPatch(attack, patch.to(device), not config.whole_grid, settings)
        by_pattern[pattern] = by_content.setdefault(patch.numpy().tobytes(), item)
    return list(by_content.values()), by_pattern


def _summarize_study(
    name: str, deviations: Mapping[str, float | None], noise_deviation: float | None
) -> ResultPart:
    """Return the chart and the summary of the study `name`; `deviations` are each pattern's worst case."""
    series = [
        Series(name=label, x=list(patterns), y=[deviations[pattern] for pattern in patterns.values()])
        for label, patterns in STUDIES[name].series.items()
    ]
    x_values = series[0].x
    panel = Panel(
        kind="bars" if isinstance(x_values[0], str) else "lines",
        x_label=STUDIES[name].x_label,
        y_label="Worst-case deviation (px)",
        series=[*series, Series(name="noise", x=x_values, y=[noise_deviation] * len(x_values))],
    )
    return ResultPart(
        charts=[Chart(name=name, title=f"Handcrafted patches: {name}", panels=[panel])],
        summary={name: {item.name: dict(zip(map(str, item.x), item.y, strict=True)) for item in series}},
    )


def _create_patches_chart(run: RunDirectory, grid_patches: list[GridPatch]) -> Chart:
    panels = []
    for item in grid_patches:
        title = "\n".join([item.attack, *str(item.settings["pattern"]).split(",")])
        panels.append(create_patch_panel(run, title, item.patch))
    return Chart(name="patches", title="The patches", columns=9, panels=panels)


def build_patterns_findings(result: Result) -> Iterator[Finding]:
    """Yield the pattern with the largest worst-case deviation in `result`."""
    _, noise, *patterns = result.rows
    strongest = max(patterns, key=lambda row: row["worst_deviation"])
    name = f"{strongest.attack}:{strongest.settings['pattern']}".rstrip(":")
    yield Finding(
        headline=f"The strongest handcrafted patch{describe_defense(strongest.defense)} moves the flow by "
        f"{format_pixels(strongest.worst_deviation)}.",
        detail=f"That is {name}, at its worst position. A noise patch reaches "
        f"{format_pixels(noise.worst_deviation)}.{describe_extra_metrics(result, strongest)}",
        defense=strongest.defense,
    )


COMMAND = Command(PatternsConfig, with_setup(run_patterns), build_patterns_findings)
