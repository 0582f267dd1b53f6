"""The commands as Python functions. docs/commands.py writes their signatures to `api.pyi`, for editors."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from flowsiege._utils.settings import DEFAULT_MODEL
from flowsiege.commands.base import run_command
from flowsiege.commands.catalog import build_catalog
from flowsiege.commands.flow import compute_pair_flow, defend_frame
from flowsiege.commands.flow.sequences import write_sequence_flow
from flowsiege.commands.shared.setup import open_setup, with_setup
from flowsiege.commands.shared.tensor_options import load_patch
from flowsiege.config.commands import CONFIG_TYPES
from flowsiege.config.evaluation import FlowConfig
from flowsiege.config.signatures import build_signature, describe_options, expand_options
from flowsiege.errors import InputError
from flowsiege.io.outputs import OutputWriter
from flowsiege.runs.comparison import Comparison
from flowsiege.runs.record import Result

Frame = str | Path | Tensor
SWEEP_MODULES = {"sweep": "flowsiege.sweeps.sweeping", "reproduce": "flowsiege.sweeps.reproducing"}


def _create_function(name: str) -> Callable[..., Result | None]:
    config_type = CONFIG_TYPES[name]

    def run_with_arguments(*args: Any, **arguments: Any) -> Result | None:
        if len(args) > 1 or (args and config_type.positional in arguments):
            raise TypeError(f"{name}() takes one positional argument, {config_type.positional}.")
        return run_command(name, **dict(zip([config_type.positional], args, strict=False)), **arguments)

    run_with_arguments.__name__ = run_with_arguments.__qualname__ = name
    run_with_arguments.__doc__ = f"{config_type.__doc__}\n\nArgs:\n{describe_options(config_type)}"
    vars(run_with_arguments)["__signature__"] = build_signature(
        config_type, "Result | None" if name == "train" else "Result"
    )
    return run_with_arguments


@cache
def __getattr__(name: str) -> Callable[..., Any]:
    if name in SWEEP_MODULES:  # imported on first use, since most calls need none of it
        return getattr(import_module(SWEEP_MODULES[name]), name)
    if name not in CONFIG_TYPES:
        raise AttributeError(f"module 'flowsiege' has no attribute '{name}'")
    return _create_function(name)


@expand_options(FlowConfig)
def flow(
    first: Frame, second: Frame | None = None, model: str | nn.Module = DEFAULT_MODEL, **options: Any
) -> Any:
    """Return the (2,H,W) flow of one pair, in pixels; or write that of many pairs to `out`, and return it.

    Args:
        first: A file or a (3,H,W) tensor in [0,1]; or a directory of frames or a video.
        second: The second frame of a pair.
    """
    config = FlowConfig.from_values(model=model, **options)
    if second is not None:
        return with_setup(partial(compute_pair_flow, first=first, second=second))(config)
    if not isinstance(first, str | Path):
        raise InputError("flow needs two frames, or a directory or video.")
    return with_setup(partial(write_sequence_flow, source=Path(first)))(config)


def export(patch: str | Path | Tensor, *, width: str, out: str | Path, overwrite: bool = False) -> Path:
    """Write a patch for printing at a physical size, and return the file's path.

    Args:
        patch: A file, a pattern, or (3 or 4,h,w) in [0,1].
        width: Its printed width, such as "20cm" or "8in".
        out: A .pdf with cutting marks, or a .png.
        overwrite: Also replace a file that flowsiege did not write.
    """
    from flowsiege.reporting.printout import write_printout  # matplotlib is slow to import

    out = Path(out).expanduser()
    write_printout(load_patch(patch), width, out, OutputWriter(overwrite=overwrite, inputs=[patch]))
    return out


def defend(
    image: Frame,
    defense: str | nn.Module | None,
    *,
    out: str | Path | None = None,
    maps: str | Path | None = None,
    model: str | nn.Module = DEFAULT_MODEL,
    weights: str | Path | None = None,
    overwrite: bool = False,
) -> Tensor:
    """Return the (3,H,W) frame that a defense passes on.

    Args:
        image: A file, or (3,H,W) RGB in [0,1].
        defense: A name with settings, or a module.
        out: An image file to write it to.
        maps: A directory for the defense's intermediate maps.
        model: The network, for a defense that acts inside it, as guard does.
        weights: That network's.
        overwrite: Also replace files that flowsiege did not write.
    """
    out, maps = (Path(path).expanduser() if path else None for path in (out, maps))
    device = str(image.device) if isinstance(image, Tensor) else "cpu"
    with open_setup(
        FlowConfig.from_values(model=model, weights=weights, defense=defense, device=device)
    ) as setup:
        return defend_frame(image, setup.targets[0], out, maps, overwrite=overwrite)


def report(*folders: str | Path, out: str | Path | None = None, overwrite: bool = False) -> Comparison:
    """Compare stored runs on one page, and export the table.

    Args:
        *folders: Runs, sweeps, or directories that hold them at any depth.
        out: A directory, or one .html, .csv or .tex file. Default: runs/comparison.
        overwrite: Also replace files that flowsiege did not write.
    """
    from flowsiege.reporting.comparison_page import (  # matplotlib is slow to import
        check_free,
        write_comparison,
    )
    from flowsiege.reporting.pooling import compare_runs, find_stored_runs

    out = Path(out or "runs/comparison").expanduser()
    runs, skipped = find_stored_runs([Path(directory).expanduser() for directory in folders])
    if not runs:
        raise InputError("No finished run is there. Give directories that hold a result.json, at any depth.")
    check_free(out)
    comparison = compare_runs("flowsiege: runs compared", runs)
    comparison.warnings += skipped
    write_comparison(comparison, out, overwrite=overwrite)
    return comparison


def list() -> dict[str, dict[str, str]]:
    """Return the networks, weights, defenses, attacks, recipes and kinds of data, each described."""
    return build_catalog()
