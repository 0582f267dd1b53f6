import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    QUICK_OPTIONS,
    TinyNet,
    create_frames,
    create_scene,
    write_frame_directory,
    write_kitti_directory,
)

import flowsiege
from flowsiege._utils.settings import Settings
from flowsiege.cli.commands import app
from flowsiege.config.base import RunConfig
from flowsiege.io.videos import write_video

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def read_code_blocks(language):
    return [
        text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]


COMMANDS = [
    line.partition("flowsiege ")[2]
    for text in read_code_blocks("sh")
    for line in text.splitlines()
    if "flowsiege " in line
]
# Sweeps, the papers, camera records and the large training sets have tests of their own.
ONLY_PARSED = re.compile("^sweep|^reproduce|--executor slurm|--motion realistic|--stages")
SUBSTITUTES = {  # for the published networks
    r"--model (raft-small|raft|pwcnet)( --weights \S+)? ": "",
    r"--models .* dis": "--models flownetc-compact dis",
}
TINY = QUICK_OPTIONS | {
    "steps": 2,
    "limit": 1,
    "resize": None,
    "stride": 64,
    "seeds": 1,
    "batch_size": 1,
    "severities": [1],
}
NETWORK = "from helpers import TinyNet as build\n"


@pytest.fixture
def users_files(monkeypatch):
    """The files that the docs name, and settings that make each run tiny."""
    for name in "kitti2015", "kitti2012":
        write_kitti_directory(Path(name), scenes=2, size=(64, 128) if name == "kitti2015" else (72, 136))
    for name in "kitti_raw", "frames":
        write_frame_directory(Path(name), ["1.png", "2.png"], (64, 128))
    write_frame_directory(Path(), ["a.png", "b.png"])
    write_frame_directory(Path(), ["patch.png"], (16, 16))
    write_video(Path("drive.mp4"), create_scene()[:2], 25)
    for file in Path("my_nets.py"), Path("nets/raft.py"):
        file.parent.mkdir(exist_ok=True)
        file.write_text(NETWORK)
    Path("parts.py").write_text(read_code_blocks("py")[0])
    torch.save(TinyNet().state_dict(), "best.pth")
    for name in "runs", "more_runs":
        shutil.copytree(ROOT / "tests/runs/stored", name)
    from_values = Settings.from_values.__func__

    def create_tiny_config(kind, **values):
        sizes = TINY | {"scoring_steps": 1, "skip_worst": True, "skip_blind": True}
        if kind.command == "evaluate" and not values.get("data"):
            sizes["crop"] = "128x128"  # for a pattern's own size
        if values.get("region"):  # which refers to the size of the frames
            del sizes["crop"], sizes["train_crop"]
        if kind.command == "train" and not values.get("attack"):
            del sizes["size"]
        return from_values(
            kind, **values | {key: sizes[key] for key in sizes.keys() & kind.model_fields.keys()}
        )

    monkeypatch.setattr(RunConfig, "from_values", classmethod(create_tiny_config), raising=False)


@pytest.mark.parametrize("line", COMMANDS)
def test_the_commands_in_the_docs_run(line, run_cli, request):
    app.parse_args(shlex.split(line, comments=True))
    if not ONLY_PARSED.search(line):
        request.getfixturevalue("users_files")
        for published, substitute in SUBSTITUTES.items():
            line = re.sub(published, substitute, line)
        status, _, errors = run_cli(*shlex.split(line, comments=True))
        assert status == 0, errors


@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize("snippet", read_code_blocks("python"))
def test_the_python_in_the_docs_runs(snippet, compact):
    names = {"flowsiege": flowsiege, "model": compact, "module": TinyNet(), "my_module": TinyNet()}
    exec(snippet, names | dict(zip(("frame1", "frame2"), create_frames(), strict=True)))


def test_the_reference_is_current_and_every_public_name_is_described():
    assert (ROOT / "docs/commands.md").read_text() == runpy.run_path(str(ROOT / "docs/commands.py"))[
        "build_page"
    ]()
    described = set(re.findall(r"`(\w+)", (ROOT / "docs/python.md").read_text()))
    assert set(flowsiege.__all__) <= described


def test_the_docs_sweep_file_has_the_jobs_that_they_say():
    write_kitti_directory(Path("kitti2015"), scenes=1, size=(128, 128))
    write_frame_directory(Path("kitti_raw"), ["1.png", "2.png"], (128, 128))
    Path("study.toml").write_text(
        "".join(text for text in read_code_blocks("toml") if "entry-points" not in text)
    )
    assert len(flowsiege.sweep("study.toml", dry_run=True).jobs) == 24


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in re.sub(
            "[?,.]", "", file.read_text().lower()
        )
