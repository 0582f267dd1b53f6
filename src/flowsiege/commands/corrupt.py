"""`flowsiege corrupt`: EPE and deviation by corruption and severity (Schrodi et al. 2022, figure 16)."""

from collections.abc import Iterator
from itertools import product
from statistics import fmean

from torch import Tensor

from flowsiege._utils.seeding import create_generator
from flowsiege.backends.base import run_clean_pass
from flowsiege.commands.base import Command
from flowsiege.commands.shared.data import open_evaluation_set
from flowsiege.commands.shared.execution import execute_run
from flowsiege.commands.shared.images import create_image_panel
from flowsiege.commands.shared.samples import create_evaluator, evaluate_pairs
from flowsiege.commands.shared.setup import with_setup
from flowsiege.config.perturbations import CorruptConfig
from flowsiege.datasets.prefetch import prefetch_items
from flowsiege.evaluation.evaluator import create_sample
from flowsiege.evaluation.setup import EvaluationSetup
from flowsiege.io.images import to_tensor, to_uint8
from flowsiege.reporting.formatting import describe_epe_change, format_pixels
from flowsiege.runs.charts import Chart, Panel, Series
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.runs.tables import describe_defense
from flowsiege.structures.attacked_batch import AttackedBatch
from flowsiege.structures.batch import Batch
from flowsiege.structures.finding import Finding
from flowsiege.structures.records import Sample
from flowsiege.transforms.corruptions import apply_corruption

MAX_NAMED_CORRUPTIONS = 3  # in the finding


def resolve_corrupt_config(config: CorruptConfig) -> CorruptConfig:
    """Return `config` with distinct corruptions, and with distinct severities in ascending order."""
    corruptions = list(dict.fromkeys(config.corruptions))
    return config.model_copy(
        update={"corruptions": corruptions, "severities": sorted(set(config.severities))}
    )


def run_corrupt(config: CorruptConfig, setup: EvaluationSetup) -> Result:
    """Evaluate the target of `setup` under each corruption and severity of `config`."""
    (target,) = setup.targets
    dataset = open_evaluation_set(config)
    evaluator = create_evaluator(config, setup.components)
    conditions = list(product(config.corruptions, config.severities))

    def evaluate_pair(clean: Batch) -> Iterator[Sample]:
        cached = run_clean_pass(target.model, clean)
        yield create_sample(clean, target.label, "none", [evaluator.measure_clean(cached)])
        corrupted_pairs = prefetch_items(
            lambda condition: [_corrupt_frame(config, clean, index, *condition) for index in (0, 1)],
            conditions,
        )
        for (name, severity), frames in zip(conditions, corrupted_pairs, strict=True):
            frame1, frame2 = (frame[None].to(setup.device) for frame in frames)
            measurements = evaluator.measure_flow(
                cached, AttackedBatch(frame1, frame2), cached(frame1, frame2)
            )
            yield create_sample(clean, target.label, name, measurements, severity=severity)

    def measure_corruptions(run: RunDirectory) -> ResultPart:
        sample_count = 1 + len(conditions)
        return evaluate_pairs(
            run, dataset, evaluate_pair, setup.device, quiet=config.quiet, samples_per_pair=sample_count
        )

    def analyze_rows(run: RunDirectory, result: Result) -> ResultPart:
        frames_chart = _create_frames_chart(run, config, dataset.read(0))
        return _summarize_rows(config, result, target.label) + ResultPart(charts=[frames_chart])

    return execute_run(config, setup, dataset, measure_corruptions, analyze_rows)


def _corrupt_frame(config: CorruptConfig, clean: Batch, frame_index: int, name: str, severity: int) -> Tensor:
    """Return frame 0 or 1 of the pair `clean` as (3,H,W) on the CPU, after the corruption `name`."""
    generator = create_generator(config.seed, name, clean.ids[0], 0 if config.consistent else frame_index)
    image = to_uint8((clean.frame1, clean.frame2)[frame_index][0])
    return to_tensor(apply_corruption(image, name, severity, generator))


def _summarize_rows(config: CorruptConfig, result: Result, defense: str) -> ResultPart:
    """Return the mean and the bar chart of each metric that every row has."""
    panels, summary = [], {}
    for metric, y_label in ("epe", "EPE (px)"), ("deviation", "Deviation (px)"):
        values_by_severity = {
            severity: [result.row(defense, name, severity=severity)[metric] for name in config.corruptions]
            for severity in config.severities
        }
        if any(None in values for values in values_by_severity.values()):
            continue
        summary[f"mean_{metric}"] = fmean(value for values in values_by_severity.values() for value in values)
        series = [
            Series(name=f"severity {severity}", x=[*config.corruptions], y=values)
            for severity, values in values_by_severity.items()
        ]
        panels.append(Panel(kind="bars", y_label=y_label, series=series))
    chart = Chart(name="corruptions", title="By corruption and severity", panels=panels)
    return ResultPart(charts=[chart], summary=summary)


def _create_frames_chart(run: RunDirectory, config: CorruptConfig, clean: Batch) -> Chart:
    severity = config.severities[len(config.severities) // 2]
    panels = [
        create_image_panel(run, name, to_uint8(_corrupt_frame(config, clean, 0, name, severity)))
        for name in config.corruptions
    ]
    return Chart(name="frames", title=f"The corruptions at severity {severity}", columns=3, panels=panels)


def build_corrupt_findings(result: Result) -> Iterator[Finding]:
    """Yield the mean deviation in `result`, and the corruptions with the largest."""
    clean, *corrupted = result.rows
    deviations = {
        name: fmean(row["deviation"] for row in corrupted if row.attack == name)
        for name in dict.fromkeys(row.attack for row in corrupted)
    }
    worst_names = sorted(deviations, key=lambda name: -deviations[name])[:MAX_NAMED_CORRUPTIONS]
    worst = ", ".join(f"{name} ({format_pixels(deviations[name])})" for name in worst_names)
    yield Finding(
        headline=f"The corruptions move the flow{describe_defense(clean.defense)} by "
        f"{format_pixels(result.summary['mean_deviation'])} on average.",
        detail=f"The worst, over all severities: {worst}."
        f"{describe_epe_change(clean.epe, result.summary.get('mean_epe'))}",
        defense=clean.defense,
    )


COMMAND = Command(CorruptConfig, with_setup(run_corrupt), build_corrupt_findings, resolve_corrupt_config)
