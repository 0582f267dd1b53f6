import errno
import json
import os
from pathlib import Path

import pytest
import torch

from flowsiege import InputError, load_result
from flowsiege.runs.directory import open_run

RUN = {"command": "audit", "seed": 0}


def test_a_different_run_never_takes_the_directory(tmp_path):
    with open_run(tmp_path, RUN) as run:
        run.write_artifact("patch", "patch.png", b"mine")
    with pytest.raises(InputError, match="seed was 0, and is now 1"), open_run(tmp_path, RUN | {"seed": 1}):
        pass
    assert (tmp_path / "patch.png").read_bytes() == b"mine"


def test_a_second_run_at_the_same_time_raises(tmp_path):
    with open_run(tmp_path, RUN), pytest.raises(InputError, match="Another run"), open_run(tmp_path, RUN):
        pass


def test_other_files_may_share_the_directory_but_are_never_replaced(tmp_path):
    (tmp_path / "slurm.log").write_text("log")
    (tmp_path / "report.html").write_text("my own")
    with pytest.raises(InputError, match=r"already holds report\.html"), open_run(tmp_path, RUN):
        pass
    (tmp_path / "report.html").unlink()
    with open_run(tmp_path, RUN) as run:
        assert run.path == tmp_path


def test_default_directories_repeat_for_the_same_run_only():
    def get_directory(sketch=(1.0, 2.0), **changes):
        behavior = {"platform": "cpu", "sketches": {"flow": sketch}, "noise": {"flow": 0}}
        with open_run(None, RUN | {"behavior": behavior} | changes) as run:
            return run.path

    assert get_directory() == get_directory(sketch=[1.00001, 2.0])
    assert len({get_directory(), get_directory(seed=1), get_directory(sketch=[1.5, 2.0])}) == 3


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with open_run(tmp_path, RUN) as run:
        run.save_checkpoint("part", lambda: {0: [torch.ones(2), None, "text"]}, now=True)
        monkeypatch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(InputError, match="No space left"):
            run.save_checkpoint("part", lambda: "newer", now=True)
        tensor, *rest = run.load_checkpoint("part")[0]
    assert (tensor.tolist(), rest) == ([1, 1], [None, "text"])
    assert [file.name for file in (tmp_path / "checkpoints").iterdir()] == ["part.safetensors"]


@pytest.mark.parametrize(
    ("content", "message"), [(json.dumps({"schema_version": 99}), "newer"), ("{", "damaged")]
)
def test_unreadable_results_are_named(content, message):
    Path("result.json").write_text(content)
    with pytest.raises(InputError, match=message):
        load_result(".")


def test_a_run_that_failed_before_it_saved_anything_frees_its_directory(tmp_path):
    with pytest.raises(InputError), open_run(tmp_path, {"batch_size": 64}):
        raise InputError("out of memory")
    with open_run(tmp_path, {"batch_size": 8}) as run:
        assert run.path == tmp_path


def test_every_changed_byte_of_a_checkpoint_is_detected(tmp_path):
    state = {"patch": torch.arange(6.0), "done": 17}
    with open_run(tmp_path, RUN) as run:
        run.save_checkpoint("part", lambda: state, now=True)
        file = tmp_path / "checkpoints/part.safetensors"
        content = file.read_bytes()
        for index in range(len(content)):
            file.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
            with pytest.raises(InputError, match=r"part\.safetensors is damaged"):
                run.load_checkpoint("part")


def test_an_unfinished_run_of_earlier_methods_is_left_untouched(tmp_path):
    with open_run(tmp_path, RUN | {"methods": 6}) as run:
        run.save_checkpoint("part", lambda: 1, now=True)
    content = (tmp_path / "checkpoints/part.safetensors").read_bytes()
    with pytest.raises(InputError, match="another version"), open_run(tmp_path, RUN | {"methods": 7}):
        pass
    assert (tmp_path / "checkpoints/part.safetensors").read_bytes() == content
