from copy import deepcopy
from functools import lru_cache
from itertools import count
from urllib.error import URLError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from hypothesis import settings

import flowsiege
from flowsiege.cli import main
from flowsiege.datasets.pairs import ScenePairs
from flowsiege.reporting.page import PUBLISHING
from flowsiege.runs.directory import RunDirectory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no core is left waiting for one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("sweeps", "commands", "cli"))


@pytest.fixture(autouse=True)
def _isolate_directory_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLOWSIEGE_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _allow_only_loopback(monkeypatch):
    """To the downloader, every other address looks as it does without a network."""

    def open_loopback(url, **options):
        if urlsplit(url).hostname != "127.0.0.1":
            raise URLError("Network is unreachable")
        return build_opener(ProxyHandler({})).open(url, **options)

    monkeypatch.setattr("flowsiege.io.downloads.urlopen", open_loopback)


@pytest.fixture(autouse=True)
def _use_fast_fonts_outside_reporting(request, monkeypatch):
    """Embedding a TrueType font takes half of a figure's time."""
    if request.path.parent.name != "reporting":
        monkeypatch.setitem(PUBLISHING, "pdf.fonttype", 3)


_read_cached_scene = lru_cache(48)(ScenePairs.read)


@pytest.fixture(autouse=True)
def _cache_scenes_outside_datasets(request, monkeypatch):
    """Most runs ask for the same few."""
    if request.path.parent.name != "datasets":
        monkeypatch.setattr(ScenePairs, "read", lambda *scene: deepcopy(_read_cached_scene(*scene)))


@pytest.fixture(scope="session")
def compact():
    return flowsiege.load_model()


@pytest.fixture
def run_cli(capsys):
    """Run the command in this process; return its status, output and errors."""

    def run_main(*arguments):
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run_main


@pytest.fixture
def interrupt_run(monkeypatch):
    """Start a run, and press Ctrl-C once it has saved so many checkpoints."""

    def run_until_checkpoint(start, checkpoints):
        save, calls = RunDirectory.save_checkpoint, count(1)

        def save_then_stop(self, part, state, now=False):
            save(self, part, state, now=True)
            if next(calls) == checkpoints:
                raise KeyboardInterrupt

        monkeypatch.setattr(RunDirectory, "save_checkpoint", save_then_stop)
        with pytest.raises(KeyboardInterrupt):
            start()

    return run_until_checkpoint
