"""`flowsiege reproduce`: the papers' results, each as a sweep file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flowsiege._utils.options import format_options, split_options
from flowsiege.commands.catalog import list_paper_files
from flowsiege.config.commands import CONFIG_TYPES
from flowsiege.config.signatures import expand_options
from flowsiege.config.sweeps import ReproduceConfig
from flowsiege.datasets.discovery import open_data
from flowsiege.errors import InputError, create_unknown_name_error
from flowsiege.models.published import WEIGHTS, list_published_weights
from flowsiege.runs.comparison import Comparison
from flowsiege.sweeps.grids import Cell
from flowsiege.sweeps.sweep_file import read_sweep
from flowsiege.sweeps.sweeping import execute_sweep

KITTI_URL = "https://www.cvlibs.net/datasets/kitti/"
# For each dataset placeholder in the sweep files: the option that gives its path, and its source.
DATASET_PLACEHOLDERS = {
    "$kitti2015": ("data", f"KITTI 2015 with its development kit, from {KITTI_URL}eval_scene_flow.php"),
    "$kitti_raw": ("train_data", f"the synced KITTI raw drives, from {KITTI_URL}raw_data.php"),
    "$kitti2012": ("kitti2012", f"KITTI 2012, from {KITTI_URL}eval_stereo_flow.php"),
}
KITTI_PAIR_COUNT = 200
QUICK_NOTE = (
    "This is no reproduction: --quick runs the same path on the bundled networks, with a few small pairs "
    "and steps. Its figures cannot be compared with the published ones."
)
QUICK_SETTINGS = {
    "limit": 1,
    "crop": "128x256",
    "train_crop": "128x192",
    "placements": 1,
    "stride": 64,
    "steps": 8,
    "thresholds": [0.1, 0.3],
    "strengths": [3, 15],
    "severities": [1, 5],
    "attack_steps": 2,
    "scoring_steps": 2,
    "seeds": 1,
}


@expand_options(ReproduceConfig)
def reproduce(name: str = "", **options: Any) -> Comparison:
    """Repeat one result of the papers, or list the files that it lacks and where to get them.

    Args:
        name: As `flowsiege.list` shows them, such as thesis-table-4.1 or supplement-figure-9.
    """
    config = ReproduceConfig.from_values(**options)
    paths = list_paper_files()
    if not name:
        raise InputError(f"Name one of: {', '.join(paths)}.")
    if name not in paths:
        raise create_unknown_name_error("result", name, paths)
    file = read_sweep(paths[name])
    missing: dict[str, None] = {}
    cells = [
        _apply_quick_settings(cell) if config.quick else _resolve_files(cell, config, missing)
        for cell in file.cells
    ]
    if missing:
        lines = "".join(f"\n  {line}" for line in missing)
        raise InputError(f"{name} needs these files; --quick tries it without them.{lines}")
    file_options = dict(file.options)
    if config.quick:
        file_options["title"] += " (quick: no reproduction)"
        file_options["note"] = QUICK_NOTE
        if config.data or config.train_data or config.kitti2012 or config.weights:
            file_options["note"] += (
                " Your data and weights are not used; --dry-run without --quick checks them."
            )
    elif config.data and (pair_count := len(open_data(config.data))) != KITTI_PAIR_COUNT:
        note = (
            f"{config.data} has {pair_count} pairs, and the papers evaluate {KITTI_PAIR_COUNT}, so the "
            "figures cannot be compared."
        )
        file_options["note"] = f"{note} {file_options.get('note', '')}".strip()
    out = config.out or Path("runs", f"{name}-quick" if config.quick else name)
    return execute_sweep(replace(file, cells=cells, options=file_options), config, out, Path.cwd())


def _resolve_files(cell: Cell, config: ReproduceConfig, missing: dict[str, None]) -> Cell:
    """Return `cell` with the paths of its data and weights; absent ones are added to `missing`."""

    def resolve_placeholder(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(resolve_placeholder, value))
        if value not in DATASET_PLACEHOLDERS:
            return value
        option, source = DATASET_PLACEHOLDERS[value]
        if not ((path := vars(config)[option]) and path.exists()):
            option_name = option.replace("_", "-")
            missing[f"--{option_name} {path or 'DIRECTORY'}: {source}"] = None
        return str(path)

    settings = {key: resolve_placeholder(value) for key, value in cell.settings.items()}
    if "weights" not in cell.sources:
        settings["weights"] = _resolve_weights(settings["model"], settings.get("weights"), config, missing)
    return replace(cell, settings=settings)


def _resolve_weights(model: str, name: str | None, config: ReproduceConfig, missing: dict[str, None]) -> str:
    """An unpublished `name` is that of a file that users train."""
    name = name or next(iter(list_published_weights(model.partition(":")[0])))
    record = WEIGHTS.get(name)
    file = record.file if record else name
    if config.weights and (config.weights / file).exists():
        return str(config.weights / file)
    if not record:
        command = f"flowsiege train --model {model} --stages chairs:data=CHAIRS things:data=THINGS"
        missing[f"{file} in --weights DIRECTORY: it is not published; make it with '{command}'"] = None
    elif not (config.download or record.path.exists()):
        missing[f"{file} in --weights DIRECTORY, or by --download: from {record.url} ({record.licence})"] = (
            None
        )
    return name


def _apply_quick_settings(cell: Cell) -> Cell:
    fields = CONFIG_TYPES[cell.command].model_fields
    name, options = split_options(cell.settings["model"])
    dropped = {"weights", "data", "train_data", "raw_data", "resize", "rates", "keep_overlap"}
    settings = {key: value for key, value in cell.settings.items() if key not in dropped}
    settings |= {key: value for key, value in QUICK_SETTINGS.items() if key in fields}
    bundled = "flownetc-compact" if name == "flownetc" else "robust-flownetc-compact"
    settings["model"] = format_options(
        bundled, {key: options[key] for key in options.keys() & {"normalization"}}
    )
    if "size" in settings:
        settings["size"] //= 3
    if settings.get("motion") == "realistic":
        settings["motion"] = "random"  # generated scenes have no camera records
    return replace(cell, settings=settings)
