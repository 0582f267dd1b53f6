from pathlib import Path

import pytest
import torch
from helpers import write_kitti_directory

import flowsiege
from flowsiege.commands.catalog import list_paper_files
from flowsiege.config.commands import CONFIG_TYPES
from flowsiege.sweeps.reproducing import DATASET_PLACEHOLDERS
from flowsiege.sweeps.sweep_file import read_sweep
from flowsiege.sweeps.worker import execute_job


def test_every_result_of_the_papers_has_its_file():
    assert set(list_paper_files()) == {
        "thesis-table-4.1",
        "supplement-table-1",
        "supplement-section-7",
        *(f"thesis-figure-4.{n}" for n in (5, 6, 8)),
        *(f"supplement-figure-{n}" for n in (3, 4, 5, 6, 7, 9, 12, 13, 15, 16)),
    }


@pytest.mark.parametrize("name", list_paper_files())
def test_quick_runs_and_finds_a_figure_for_each_published_one(name, monkeypatch):
    # In this process, which avoids starting sixteen workers.
    monkeypatch.setattr(
        "flowsiege.sweeps.sweeping.run_locally", lambda jobs, *_, quiet: list(map(execute_job, jobs))
    )
    for cell in read_sweep(list_paper_files()[name]).cells:  # the full settings are valid too
        CONFIG_TYPES[cell.command].from_values(**cell.settings)
        assert all(
            value in DATASET_PLACEHOLDERS for value in cell.settings.values() if str(value).startswith("$")
        )
    comparison = flowsiege.reproduce(name, quick=True, quiet=True, threads=torch.get_num_threads())
    assert {job.status for job in comparison.jobs} == {"done"}
    assert "–" not in [figure.ours for figure in comparison.published]
    assert "no reproduction" in comparison.files[0].read_text()


def test_all_missing_files_are_listed_with_their_sources(run_cli):
    write_kitti_directory(Path("kitti"))
    status, _, err = run_cli("reproduce", "supplement-table-1", "--data", "kitti")
    lines = err.splitlines()[1:]
    assert (status, len(lines)) == (2, 3)
    assert all("https://" in line for line in lines)
    assert all(name in err for name in ("--train-data", "FlowNet2-C_checkpoint", "FlowNet2_checkpoint"))
    assert not Path("runs").exists()


def test_given_the_files_it_plans_the_papers_settings():
    write_kitti_directory(Path("kitti"), scenes=1)
    Path("weights").mkdir()
    torch.save(
        flowsiege.load_model("flownetc", "random").state_dict(), "weights/FlowNet2-C_checkpoint.pth.tar"
    )
    plan = flowsiege.reproduce("supplement-figure-5", data="kitti", weights="weights", dry_run=True)
    assert [job.labels for job in plan.jobs] == [{"size": 102}, {"size": 153}]
