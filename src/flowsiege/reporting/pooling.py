"""Finding stored runs, and pooling those that differ only in their seed."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from flowsiege.errors import InputError
from flowsiege.runs.cache_key import BEHAVIOR, is_same_behavior
from flowsiege.runs.comparison import (
    FILE,
    UNTRUSTED_MARK,
    Comparison,
    JobRecord,
    Line,
    get_job_directory,
    load_comparison,
)
from flowsiege.runs.record import Result, load_result
from flowsiege.runs.tables import METRIC_COLUMNS, list_extra_metrics
from flowsiege.structures.records import Row, Setting
from flowsiege.structures.threats import RANDOM_POSE

MAX_RUNS = 100_000
MAX_WARNINGS = 20
REPEAT_TOLERANCE = 1e-3  # relative
# How a run was evaluated, with the defaults. Runs that differ in any of these get separate tables.
PROTOCOL = {
    "truth": "occ",
    "crop": None,
    "resize": None,
    "patch_area": "left-out",
    "motion": "static",
    "copies": 1,
    "opacity": 1.0,
    "position": None,
    "shift": None,
    "per_pair": False,
    "mask": None,
}
# Settings that rows or fingerprints identify instead, and those that change no result.
IGNORED_SETTINGS = {
    *PROTOCOL,
    "seed",
    "out",
    "device",
    "quiet",
    "report",
    "save",
    "data",
    "limit",
    "every",
    "raw_data",
    "mapping",
    "defense",
    "defenses",
    "validate_every",
}
# The fingerprint that identifies each named file, which may have moved or changed.
CONTENT_HASHES = {
    "weights": "weights_sha256",
    "patch": "patch_sha256",
    "perturbation": "perturbation_sha256",
    "train_data": "train_data_fingerprint",
    "target": "target_sha256",
    "region": "region_sha256",
    "shape": "shape_sha256",
    "stages": "stages",
}
# Entries of the provenance that identify a run, with their defaults.
PROVENANCE_DEFAULTS = {
    "code_sha256": "",
    "components_sha256": "",
    "other_weights_sha256": "",
    "processes": 1,
    "methods": 1,
}
# A setting with one of these values equals one that an older run lacks.
UNSET_VALUES: tuple[Any, ...] = (None, [], RANDOM_POSE, [RANDOM_POSE])

Identity = dict[str, tuple[str, Setting]]  # by name: what decides equality (empty if unset), and its label


@dataclass(frozen=True)
class StoredRun:
    """A finished `result`, and the `job` that made it if it belongs to a sweep."""

    result: Result
    job: JobRecord | None = None


RunsByDraw = dict[tuple[Any, ...], list[StoredRun]]


def find_stored_runs(directories: Sequence[Path]) -> tuple[list[StoredRun], list[str]]:
    """Return the runs in or below `directories`, and a warning for each one that was skipped."""
    found: dict[Path, JobRecord | None] = {}
    warnings: list[str] = []
    for directory in directories:
        if not directory.exists():
            raise InputError(f"{directory} does not exist. Check the path.")
        found |= {path.resolve(): job for path, job in _find_result_files(directory, warnings)}
    if len(found) > MAX_RUNS:
        raise InputError(
            f"That is {len(found):,} runs, and the limit is {MAX_RUNS:,}. Give fewer directories."
        )
    runs = []
    for path, job in found.items():
        try:
            runs.append(StoredRun(load_result(path, brief=True), job))
        except InputError as error:
            if len(found) == 1:
                raise
            warnings.append(f"Skipped: {error}")
    return runs, warnings


def _find_result_files(root: Path, warnings: list[str]) -> Iterator[tuple[Path, JobRecord | None]]:
    if root.is_file():
        yield root, None
        return

    def record_error(error: OSError) -> None:
        warnings.append(f"Skipped: {error.filename} cannot be read: {error.strerror}.")

    for name, children, files in os.walk(root, onerror=record_error):
        directory = Path(name)
        jobs = []
        try:
            jobs = load_comparison(directory).jobs if FILE in files else []
        except InputError as error:
            warnings.append(f"Skipped: {error}")
        children.sort()
        if "run.json" in files or "result.json" in files:
            children.clear()
        elif jobs and "jobs" in children:  # which also holds the jobs of the sweep file's earlier versions
            children.remove("jobs")
        result_files = [(get_job_directory(directory, job.key) / "result.json", job) for job in jobs]
        finished = [(file, job) for file, job in result_files if file.exists()]
        yield from finished
        if len(finished) < len(jobs):
            warnings.append(f"Skipped: {len(jobs) - len(finished)} job(s) of {directory} are not finished.")
        if "result.json" in files:
            yield directory / "result.json", None
        elif "run.json" in files:
            warnings.append(f"Skipped: {directory} is not finished.")


def compare_runs(title: str, runs: Sequence[StoredRun]) -> Comparison:
    """Return the comparison of `runs` under a `title`, with a table for each protocol."""
    comparison = Comparison(title=title, runs=[str(run.result.folder) for run in runs])
    comparison.metrics, comparison.warnings = _merge_metric_descriptions(runs)
    by_protocol = defaultdict(list)
    for run in runs:
        by_protocol[json.dumps(_get_protocol(run.result))].append(run)
    protocols = [json.loads(text) for text in by_protocol]
    differing = [key for key in next(iter(protocols), {}) if len({str(p[key]) for p in protocols}) > 1]
    for index, (protocol, group) in enumerate(zip(protocols, by_protocol.values(), strict=True)):
        comparison.protocols.append(_describe_protocol(protocol, group[0].result, differing))
        comparison.rows += _pool_rows(index, group)
    if differing:
        comparison.warnings.append(
            f"The runs follow {len(protocols)} protocols, which differ in {', '.join(differing)}. They are "
            "not pooled, and each has its own table."
        )
    if not all(line.trusted for line in comparison.rows):
        comparison.warnings.append(
            f"Do not rely on the rows marked {UNTRUSTED_MARK}. The warnings below say why."
        )
    run_counts = Counter(diagnostic for run in runs for diagnostic in run.result.diagnostics)
    by_severity = sorted(run_counts, key=lambda diagnostic: diagnostic.severity != "error")
    comparison.warnings += [f"In {run_counts[d]} run(s): {d.message}" for d in by_severity[:MAX_WARNINGS]]
    return comparison


def _merge_metric_descriptions(runs: Sequence[StoredRun]) -> tuple[dict[str, Any], list[str]]:
    """Return the custom metrics that `runs` describe alike, and a warning for each other one."""
    descriptions: dict[str, Any] = {}
    conflicting = set()
    for run in runs:
        for name, description in run.result.summary.get("metrics", {}).items():
            if descriptions.setdefault(name, description) != description:
                conflicting.add(name)
    warnings = [
        f"The runs differ in the unit or direction of the metric {name}." for name in sorted(conflicting)
    ]
    return {name: item for name, item in descriptions.items() if name not in conflicting}, warnings


def _get_protocol(result: Result) -> dict[str, Any]:
    settings = {name: result.spec.get(name, default) for name, default in PROTOCOL.items()}
    settings["mask"] = result.provenance.get("mask_sha256", settings["mask"])
    return {"data": result.provenance.get("data_fingerprint")} | settings


def _describe_protocol(protocol: dict[str, Any], example: Result, differing: list[str]) -> str:
    data = example.provenance.get("data", {})
    text = f"{data.get('pairs', 0)} pair(s) of {data.get('kind', 'no data')}"
    if "data" in differing and example.spec.get("data"):
        text += f" ({Path(example.spec['data']).name}, {str(protocol['data'])[:6]})"
    values = {
        key: protocol[key]
        for key, default in PROTOCOL.items()
        if key in differing or protocol[key] != default
    }
    if "mask_sha256" in example.provenance:
        values["mask"] = f"{_format_value(example.spec.get('mask'))} ({protocol['mask'][:6]})"
    return ", ".join([text, *(f"{key.replace('_', ' ')} {value or 'none'}" for key, value in values.items())])


def _identify_run(run: StoredRun) -> Identity:
    """Return all but the seed that distinguishes `run` from others of its protocol."""
    result = run.result
    values = {"command": result.command} | {k: v for k, v in result.spec.items() if k not in IGNORED_SETTINGS}
    if "attack" in values:  # the rows have an attack of their own
        values["method"] = values.pop("attack")
    identity: Identity = {
        name: ("" if value in UNSET_VALUES else json.dumps(value), _format_value(value))
        for name, value in values.items()
    }
    for name, fingerprint in CONTENT_HASHES.items():
        if fingerprint in result.provenance:
            identity[name] = (
                json.dumps(result.provenance[fingerprint]),
                _format_value(values.get(name) or "default"),
            )
    if result.command == "train" and result.spec.get("weights") == "random":
        identity["weights"] = "", "none"  # the initialization depends on the seed
    for name, default in PROVENANCE_DEFAULTS.items():
        text = str(result.provenance.get(name, default))
        identity[name] = text, text[:6]
    if run.job:
        identity |= {name: (source.family, source.name) for name, source in run.job.sources.items()}
    return identity


def _freeze_identity(identity: Identity) -> frozenset[tuple[str, str]]:
    """Return a key that depends neither on the order of the entries nor on those that are unset."""
    return frozenset((name, value) for name, (value, _) in identity.items() if value)


def _format_value(value: Any) -> Setting:
    if isinstance(value, list):
        return " ".join(str(_format_value(item)) for item in value)
    if isinstance(value, str) and Path(value).is_absolute():
        return "/".join(Path(value).parts[-2:])
    return value if isinstance(value, int | float) and not isinstance(value, bool) else str(value or "")


def _get_draw(run: StoredRun) -> tuple[Any, ...]:
    """Return the seed of a run, and the keys of the jobs that made its inputs."""
    sources = run.job.sources.values() if run.job else ()
    return run.result.spec.get("seed", 0), *(source.key for source in sources)


def _separate_behaviors(runs: list[StoredRun], identities: list[Identity]) -> None:
    """Add `behavior` to each identity: a number that separates runs whose hashes agree but outputs do not."""
    groups: dict[Any, list[RunsByDraw]] = defaultdict(list)
    for run, identity in zip(runs, identities, strict=True):
        candidates = groups[_freeze_identity(identity)]
        index = next((n for n, group in enumerate(candidates) if _can_join(run, group)), len(candidates))
        if index == len(candidates):
            candidates.append({})
        candidates[index].setdefault(_get_draw(run), []).append(run)
        identity[BEHAVIOR] = str(index), index + 1


def _can_join(run: StoredRun, group: RunsByDraw) -> bool:
    """Return whether `run` behaves as the runs of `group`, and repeats the rows of any with its seed."""
    # Weights that were initialized or trained with the run's seed behave differently for each seed.
    if run.result.command != "train" and not (run.job and "weights" in run.job.sources):
        behaviors = (
            member.result.provenance.get(BEHAVIOR) for member in (run, next(iter(group.values()))[0])
        )
        if not is_same_behavior(*behaviors):
            return False
    rows = {(_get_defense(run.result, row), *row.condition[1:]): row for row in run.result.rows}
    return all(
        math.isclose(rows[key][name] or 0, row[name] or 0, rel_tol=REPEAT_TOLERANCE, abs_tol=1e-6)
        for other in group.get(_get_draw(run), ())
        for row in other.result.rows
        if (key := (_get_defense(other.result, row), *row.condition[1:])) in rows
        for name in ("deviation", "epe")
    )


def _pool_rows(protocol: int, runs: list[StoredRun]) -> Iterator[Line]:
    identities = [_identify_run(run) for run in runs]
    _separate_behaviors(runs, identities)
    variants = _list_variants(identities)
    pooled: dict[tuple[Any, ...], dict[tuple[Any, ...], Row]] = defaultdict(dict)
    variant_by_key = {}
    defenses_by_label = defaultdict(set)
    untrusted_keys = set()
    for run, identity, variant in zip(runs, identities, variants, strict=True):
        draw = _get_draw(run)
        for row in run.result.rows:
            defense = _get_defense(run.result, row)
            key = _freeze_identity(identity), defense, *row.condition[1:]
            pooled[key].setdefault(draw, row)  # a repeated run counts once
            variant_by_key[key] = variant
            if not run.result.is_trusted:
                untrusted_keys.add(key)
            defenses_by_label[row.defense].add(defense)
    has_other_threats = any(row.threat != RANDOM_POSE for run in runs for row in run.result.rows)
    for key, by_seed in pooled.items():
        first = next(iter(by_seed.values()))
        names = [*METRIC_COLUMNS, *list_extra_metrics(by_seed.values())]
        metrics: dict[str, list[Any]] = {
            name: [row.get_metric(name) for row in by_seed.values()] for name in names
        }
        metrics = {name: values for name, values in metrics.items() if None not in values}
        yield Line(
            protocol=protocol,
            variant=variant_by_key[key],
            attack=first.attack,
            settings={
                name: value for name, value in first.settings.items() if name != "threat" or has_other_threats
            },
            defense=key[1] if len(defenses_by_label[first.defense]) > 1 else first.defense,
            seeds=sorted(draw[0] for draw in by_seed),
            trusted=key not in untrusted_keys,
            mean={name: fmean(values) for name, values in metrics.items()},
            spread={name: stdev(values) for name, values in metrics.items() if len(values) > 1},
        )


def _get_defense(result: Result, row: Row) -> str:
    """Return the defense of `row` with its settings, which only the spec of `result` has."""
    for text in result.spec.get("defenses") or [result.spec.get("defense", "none")]:
        if "+".join(stage.partition(":")[0] for stage in text.split("+")) == row.defense:
            return str(text)
    return row.defense


def _list_variants(identities: list[Identity]) -> list[dict[str, Setting]]:
    """Keep the model, and as few other names as distinguish the runs."""
    keys = [json.dumps(identity) for identity in identities]
    distinct = dict(zip(keys, identities, strict=True))
    names = dict.fromkeys(["model", "command", *(name for identity in identities for name in identity)])
    variants: dict[str, dict[str, Setting]] = {key: {} for key in distinct}
    for name in names:
        groups = defaultdict(list)
        for key, identity in distinct.items():
            groups[json.dumps(variants[key])].append(identity.get(name, ("", "")))
        if name != "model" and all(len({value for value, _ in group}) == 1 for group in groups.values()):
            continue
        suffixes: dict[tuple[str, Setting], dict[str, int]] = defaultdict(dict)
        for key, identity in distinct.items():
            value, text = identity.get(name, ("", ""))
            same_name = suffixes[json.dumps(variants[key]), text]
            number = same_name.setdefault(value, len(same_name) + 1)
            variants[key][name] = text if number == 1 else f"{text} ({number})"
    return [variants[key] for key in keys]
