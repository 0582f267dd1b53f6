"""The commands. Their options come from the configs."""

from itertools import count
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

import flowsiege
from flowsiege._utils.settings import DEFAULT_MODEL, Settings
from flowsiege.cli.printing import print_catalog, print_comparison, print_result
from flowsiege.config.base import RunConfig
from flowsiege.config.commands import CONFIG_TYPES
from flowsiege.config.evaluation import FlowConfig
from flowsiege.config.sweeps import ReproduceConfig, SweepConfig

app = App(
    name="flowsiege",
    help="How far can an attacker push an optical-flow network, and does a defense help?",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    print_error=False,
    exit_on_error=False,
    verbose=False,
    suppress_keyboard_interrupt=False,
    result_action="return_none",
)
FLAT = Parameter(name="*")
Json = Annotated[bool, Parameter(help="Print the stored JSON, and nothing else, on standard output.")]
Overwrite = Annotated[
    bool,
    Parameter(
        help="Also replace files that flowsiege did not write, or that were modified since. Never an input."
    ),
]
_sort_keys = count()  # the help lists commands in the order of their definition


def _get_given_options(config: Settings | None) -> dict[str, Any]:
    return config.model_dump(exclude_unset=True) if config else {}


def _add_run_command(config_type: type[RunConfig]) -> None:
    """Add the command that calls the function of its name, and prints the result."""

    def run_and_print(*, config: Any = None, json: Json = False) -> None:
        if result := getattr(flowsiege, config_type.command)(**_get_given_options(config)):
            print_result(result, as_json=json)

    run_and_print.__annotations__["config"] = Annotated[config_type | None, FLAT]
    run_and_print.__doc__ = config_type.__doc__
    app.command(run_and_print, name=config_type.command, sort_key=next(_sort_keys))


for _config_type in CONFIG_TYPES.values():
    _add_run_command(_config_type)


@app.command(sort_key=next(_sort_keys))
def sweep(file: Path, /, *, config: Annotated[SweepConfig | None, FLAT] = None, json: Json = False) -> None:
    """Run a grid of these commands, locally or on Slurm. A repeated call runs only the missing jobs.

    Args:
        file: The sweep, in TOML.
    """
    print_comparison(flowsiege.sweep(file, **_get_given_options(config)), as_json=json)


@app.command(sort_key=next(_sort_keys))
def reproduce(
    name: str = "", /, *, config: Annotated[ReproduceConfig | None, FLAT] = None, json: Json = False
) -> None:
    """Repeat a table or figure of the two papers.

    Args:
        name: As 'flowsiege list' shows them, such as thesis-table-4.1 or supplement-figure-9.
    """
    print_comparison(flowsiege.reproduce(name, **_get_given_options(config)), as_json=json)


@app.command(sort_key=next(_sort_keys))
def report(*folders: Path, out: Path | None = None, overwrite: Overwrite = False, json: Json = False) -> None:
    """Compare stored runs on one page, and export the table as CSV and LaTeX.

    Args:
        folders: Runs, sweeps, or directories that hold them.
        out: A directory for the page and tables, or one .html, .csv or .tex file. Default: runs/comparison.
    """
    print_comparison(flowsiege.report(*folders, out=out, overwrite=overwrite), as_json=json)


@app.command(sort_key=next(_sort_keys))
def flow(
    first: Path, second: Path | None = None, /, *, config: Annotated[FlowConfig | None, FLAT] = None
) -> None:
    """Write the flow of one pair, or of every pair in a directory or video.

    Args:
        first: The first frame, or a directory or video.
        second: The second frame.
    """
    if not (config and config.out):
        raise flowsiege.InputError(
            "--out is required: a file, as in --out flow.flo, or a directory or .mp4 for many pairs."
        )
    flowsiege.flow(first, second, **_get_given_options(config))
    print(config.out)


@app.command(sort_key=next(_sort_keys))
def defend(
    image: Path,
    /,
    *,
    defense: str,
    out: Path,
    maps: Path | None = None,
    model: str = DEFAULT_MODEL,
    weights: str | None = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a frame as a defense passes it on.

    Args:
        image: The frame.
        defense: From 'flowsiege list', with optional settings as in lgs:threshold=0.1,strength=2.3.
        out: The image to write.
        maps: A directory for the defense's intermediate maps.
        model: For guard, which leaves the frame as it is: the network by which it marks a patch.
        weights: That network's weights.
    """
    flowsiege.defend(image, defense, out=out, maps=maps, model=model, weights=weights, overwrite=overwrite)
    print(out)


@app.command(sort_key=next(_sort_keys))
def export(patch: Path, /, *, width: str, out: Path, overwrite: Overwrite = False) -> None:
    """Write a patch for printing at a physical size.

    Args:
        patch: The patch's file.
        width: Its printed width, as in 20cm or 8in.
        out: A .pdf with cutting marks, or a .png.
    """
    print(flowsiege.export(patch, width=width, out=out, overwrite=overwrite))


@app.command(name="list", sort_key=next(_sort_keys))
def list_choices(*, json: Annotated[bool, Parameter(help="Print JSON.")] = False) -> None:
    """Show the networks, weights, defenses, attacks, recipes and kinds of data."""
    print_catalog(flowsiege.list(), as_json=json)
