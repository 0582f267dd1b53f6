"""`flowsiege sweep`: plan the jobs, run those that are missing, and compare the finished ones."""

from collections import Counter
from contextlib import chdir
from datetime import timedelta
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from pydantic import Field

from flowsiege._utils.devices import select_device
from flowsiege._utils.progress import log_message, track_progress
from flowsiege._utils.settings import Settings
from flowsiege.config.signatures import expand_options
from flowsiege.config.sweeps import SweepConfig
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.reporting.comparison_page import check_free, write_comparison, write_record
from flowsiege.reporting.pooling import MAX_WARNINGS, StoredRun, compare_runs
from flowsiege.runs.comparison import Comparison, Figure
from flowsiege.runs.locking import lock_directory
from flowsiege.runs.record import Result, load_result
from flowsiege.runs.tables import METRIC_COLUMNS
from flowsiege.structures.records import Setting
from flowsiege.sweeps.estimate import estimate_seconds
from flowsiege.sweeps.grids import normalize_table
from flowsiege.sweeps.local import count_cores, list_default_devices, run_locally
from flowsiege.sweeps.output_checks import check_job_files
from flowsiege.sweeps.planning import Plan
from flowsiege.sweeps.slurm import Cluster, parse_slurm_settings
from flowsiege.sweeps.sweep_file import SweepFile, read_sweep

DEFAULT_SLURM_THREADS = 4


class PublishedValue(Settings):
    """A value from a paper, and the rows that correspond to it.

    Attributes:
        label: Its description.
        value: As published.
        step: The step whose rows are compared with it.
        where: Selects rows by the job's labels, or by their defense, attack and settings.
        score: The metric.
        lowest: Whether to take the minimum over those rows, instead of their range.
    """

    label: str
    value: float | str
    step: str
    where: dict[str, Setting] = Field({})
    score: str = "epe"
    lowest: bool = False


@expand_options(SweepConfig)
def sweep(file: str | Path, **options: Any) -> Comparison:
    """Run the jobs of a sweep that are not done yet. A job that fails is recorded, and stops no other.

    Args:
        file: The sweep, in TOML.
    """
    config = SweepConfig.from_values(**options)
    sweep_file = read_sweep(Path(file).expanduser())
    working_directory = sweep_file.path.absolute().parent
    out = Path("runs", sweep_file.path.stem)
    if "out" in sweep_file.options:
        out = working_directory / Path(sweep_file.options["out"]).expanduser()
    return execute_sweep(sweep_file, config, config.out or out, working_directory)


def execute_sweep(file: SweepFile, config: SweepConfig, out: Path, working_directory: Path) -> Comparison:
    """Plan the jobs of a sweep, run those that are missing, and return the comparison of the finished ones.

    Args:
        file: The parsed sweep.
        config: Its options replace the file's.
        out: The sweep's directory.
        working_directory: Where the cells' relative paths start.
    """
    config = config.model_copy(update={"device": config.device or file.options.get("device")})
    out = out.resolve()
    origin = str(file.path.resolve())
    slurm_settings = parse_slurm_settings(file.options.get("slurm", {}), config.slurm)
    published = _parse_published_values(file)
    if config.executor == "slurm":
        devices = []
        default_threads = slurm_settings.get("cpus_per_task", DEFAULT_SLURM_THREADS)
    else:
        devices = list_default_devices(config.device)
        default_threads = max(1, count_cores() // len(devices))
    threads = config.threads or file.options.get("threads", default_threads)
    SweepConfig.from_values(threads=threads)  # validates the file's value
    worker_count = config.workers or len(devices)
    check_free(out, origin, overwrite=config.overwrite)
    plan = Plan(out, int(threads), quiet=config.quiet)
    with chdir(working_directory):
        with track_progress("Checking the jobs", len(file.cells), quiet=config.quiet) as advance:
            for cell in file.cells:
                plan.add_cell(cell)
                advance()
        outline = Comparison(
            title=file.options.get("title", file.path.stem),
            origin=origin,
            jobs=[cell.record for cell in plan.cells],
            notes=[*filter(None, [file.options.get("note")]), *plan.notes],
        )
        if config.dry_run:
            outline.warnings += _list_data_notes(plan)
            outline.notes.append(_estimate_durations(plan, config, worker_count))
            return outline

    check_job_files(out, plan.jobs.values(), overwrite=config.overwrite)
    cluster = Cluster(out) if config.executor == "slurm" else None
    queued: set[str] = set()
    with lock_directory(out):
        write_record(outline, out, overwrite=config.overwrite)
        (out / "logs").mkdir(exist_ok=True)
        missing = [job for job in plan.jobs.values() if not job.is_done]
        if reused_count := len(plan.jobs) - len(missing):
            log_message(f"Reusing the stored results of {reused_count} job(s) in {out}.", quiet=False)
        if cluster and missing:
            cluster.record_lost_jobs(missing)
            failures = [
                f"{job.key} had failed, and is submitted again: {job.error}" for job in missing if job.error
            ]
            outline.warnings += failures[:MAX_WARNINGS]
            cluster.submit_jobs(missing, slurm_settings, config.device, config.workers)
            if config.wait:
                cluster.wait_for_jobs()
            queued = cluster.record_lost_jobs(missing)
        elif missing:
            for job in missing:
                job.get_log_path("error").unlink(missing_ok=True)
            run_locally(missing, list(islice(cycle(devices), worker_count)), quiet=config.quiet)
        comparison = _collect_results(plan, outline, queued, published)
        write_comparison(comparison, out, as_folder=True, overwrite=config.overwrite)
    return comparison


def _parse_published_values(file: SweepFile) -> list[PublishedValue]:
    values = [
        PublishedValue.from_values(**normalize_table(table, "[[published]]"))
        for table in file.options.get("published", [])
    ]
    steps = dict.fromkeys(cell.step for cell in file.cells)
    for value in values:
        if value.score not in METRIC_COLUMNS:
            raise create_unknown_name_error("published score", value.score, METRIC_COLUMNS)
        if value.step not in steps:
            raise create_unknown_name_error("published step", value.step, steps)
    return values


def _list_data_notes(plan: Plan) -> list[str]:
    """Return the datasets' notes on missing files, which the runs will report."""
    datasets = {
        id(dataset): dataset
        for cell in plan.cells
        for dataset in (cell.data.evaluation_set, *cell.data.training_sets)
    }
    notes = dict.fromkeys(note for dataset in datasets.values() for note in dataset.pairs.notes)
    return list(notes)[:MAX_WARNINGS]


def _estimate_durations(plan: Plan, config: SweepConfig, worker_count: int) -> str:
    """Set the status and the estimate in each record of `plan`, and return a summary."""
    previous_threads = torch.get_num_threads()
    device = select_device(None if config.executor == "slurm" else config.device)
    torch.set_num_threads(min(plan.threads, count_cores()))
    try:
        for cell in plan.cells:
            cell.record.status = "done" if plan.jobs[cell.record.key].is_done else "missing"
            cell.record.estimate = 0 if cell.record.status == "done" else estimate_seconds(cell, device)
    finally:
        torch.set_num_threads(previous_threads)
    remaining = {cell.record.key: cell.record.estimate for cell in plan.cells if cell.record.estimate}
    seconds = sum(remaining.values())
    job_count = len({cell.record.key for cell in plan.cells})
    duration = timedelta(seconds=round(seconds))
    text = f"{len(remaining)} of {job_count} job(s) are left: roughly {duration} of work on this {device}"
    if worker_count > 1 and remaining:
        parallel_duration = timedelta(seconds=round(seconds / min(worker_count, len(remaining))))
        text += f", or {parallel_duration} with {worker_count} workers"
    return f"{text}. Nothing was run."


def _collect_results(
    plan: Plan, outline: Comparison, queued: set[str], published: list[PublishedValue]
) -> Comparison:
    results: dict[str, Result] = {}
    runs = []
    for record in outline.jobs:
        job = plan.jobs[record.key]
        if not job.is_done and job.key not in queued:
            record.error = next(filter(None, (plan.jobs[key].error for key in (*job.shards, job.key))), None)
        elif job.is_done and job.key not in results:
            try:
                results[job.key] = load_result(job.directory, brief=True)
                runs.append(StoredRun(results[job.key], record))
            except InputError as error:
                record.error = f"{error} Delete it to repeat the job."
        if record.error or job.key in results:
            record.status = "failed" if record.error else "done"
        elif job.key in queued:
            record.status = "submitted"
    comparison = compare_runs(outline.title, runs)
    comparison.origin = outline.origin
    comparison.jobs = outline.jobs
    comparison.notes = outline.notes
    comparison.warnings = outline.warnings + comparison.warnings
    comparison.published = [_compare_published_value(value, comparison, results) for value in published]
    counts = Counter({record.key: record.status for record in outline.jobs}.values())
    if len(results) < counts.total():
        state = ", ".join(f"{count} {status}" for status, count in counts.items())
        comparison.notes.append(f"Jobs: {state}. The same command collects them, and starts what is missing.")
    return comparison


def _compare_published_value(
    published: PublishedValue, comparison: Comparison, results: dict[str, Result]
) -> Figure:
    values = []
    for job in comparison.jobs:
        if job.step == published.step and job.key in results:
            for row in results[job.key].rows:
                attributes = {"defense": row.defense} | job.labels | {"attack": row.attack} | row.settings
                if published.where.items() <= attributes.items() and row[published.score] is not None:
                    values.append(row[published.score])
    if not values:
        measured = "–"
    elif published.lowest:
        measured = f"{min(values):.2f}"
    elif max(values) - min(values) > 0.005:
        measured = f"{min(values):.2f} – {max(values):.2f}"
    else:
        measured = f"{fmean(values):.2f}"
    return Figure(label=published.label, published=str(published.value), ours=measured)
