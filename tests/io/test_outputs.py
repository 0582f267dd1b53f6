import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import write_frame_directory

import flowsiege
from flowsiege import InputError
from flowsiege.commands.flow import sequences
from flowsiege.io.outputs import OutputWriter

OUTPUT = Path("out/flow.flo")
COMMANDS = {
    "flow.flo": lambda **options: flowsiege.flow("frames/1.png", "frames/2.png", out="flow.flo", **options),
    "flow.jpg": lambda **options: flowsiege.flow("frames/1.png", "frames/2.png", out="flow.jpg", **options),
    "flows/2.png": lambda **options: flowsiege.flow("frames", out="flows", **options),
    "flow.mp4": lambda **options: flowsiege.flow("frames", out="flow.mp4", **options),
    "lgs.png": lambda **options: flowsiege.defend("frames/1.png", "lgs", out="lgs.png", **options),
    "maps/marked.png": lambda **options: flowsiege.defend(
        "frames/1.png", "lgs", out="lgs.png", maps="maps", **options
    ),
    "print.png": lambda **options: flowsiege.export("stripes", width="2cm", out="print.png", **options),
}


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def disable_attributes(monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for name in "setxattr", "getxattr":
        monkeypatch.setattr(os, name, raise_unsupported, raising=False)


@pytest.fixture(params=["attribute", "cache", "local index"])
def record_kind(request, monkeypatch):
    """Leave only one kind of record available."""
    if request.param != "cache":
        Path("cache").write_text("a file, so that no directory can be created")
    if request.param == "attribute":
        try:
            os.setxattr("cache", "user.test", b"1")
        except (OSError, AttributeError):
            pytest.skip("the file system has no extended attributes")
    else:
        disable_attributes(monkeypatch)
    return request.param


@pytest.mark.parametrize("name", COMMANDS)
def test_command_replaces_only_its_unmodified_output(name):
    write_frame_directory(Path("frames"), ["1.png", "2.png", "3.png"])
    path, run = Path(name), COMMANDS[name]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"user data")
    before = read_tree()
    with pytest.raises(InputError, match=f"{path.name} would be lost.*`overwrite`"):
        run()
    assert read_tree() == before
    run(overwrite=True)
    assert path.read_bytes() != b"user data"
    run()
    path.write_bytes(path.read_bytes() + b"edit")
    with pytest.raises(InputError, match="would be lost"):
        run()


def test_output_is_recognized_after_its_directory_moved(record_kind):
    OutputWriter().write_files({OUTPUT: b"first"})
    assert len(list(OUTPUT.parent.iterdir())) == (2 if record_kind == "local index" else 1)
    moved = OUTPUT.parent.rename("moved") / OUTPUT.name
    OutputWriter().write_files({moved: b"second"})
    assert moved.read_bytes() == b"second"
    moved.write_bytes(b"edited")
    with pytest.raises(InputError, match="would be lost"):
        OutputWriter().check_paths([moved])


@pytest.mark.usefixtures("record_kind")
@pytest.mark.parametrize("is_renamed", [False, True])
def test_output_is_recognized_after_an_interruption_at_the_rename(is_renamed, monkeypatch):
    def raise_interrupt(source, target):
        if is_renamed:
            source.rename(target)
        raise KeyboardInterrupt

    OutputWriter().write_files({OUTPUT: b"first"})
    with monkeypatch.context() as context:
        context.setattr(Path, "replace", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            OutputWriter().write_files({OUTPUT: b"second"})
    assert OUTPUT.read_bytes() == (b"second" if is_renamed else b"first")
    OutputWriter().write_files({OUTPUT: b"third"})


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_linked_input_is_not_replaced_with_overwrite(create_link):
    Path("a.png").write_bytes(b"frame")
    create_link("a.png", "b.png")
    for source, target in ("a.png", "b.png"), ("b.png", "a.png"):
        with pytest.raises(InputError, match="one of the inputs"):
            OutputWriter(overwrite=True, inputs=[source]).write_files({Path(target): b"flow"})


def test_frames_linked_from_the_output_directory_are_inputs():
    write_frame_directory(Path("originals"), ["1.png", "2.png"])
    Path("frames").mkdir()
    for file in Path("originals").iterdir():
        Path("frames", file.name).symlink_to(file.absolute())
    with pytest.raises(InputError, match="one of the inputs"):
        flowsiege.flow("frames", out="originals", overwrite=True)


def test_input_that_was_copied_unchanged_is_not_an_output(monkeypatch):
    disable_attributes(monkeypatch)
    Path("a.png").write_bytes(b"frame")
    for _ in range(2):
        OutputWriter(inputs=["a.png"]).write_files({Path("out/a.png"): b"frame"})
    with pytest.raises(InputError, match="would be lost"):
        OutputWriter().check_paths([Path("a.png")])


def test_directories_links_and_renamed_outputs_are_not_replaced():
    OutputWriter().write_files({OUTPUT: b"flow"})
    shutil.copy(OUTPUT, "reference.flo")
    Path("flow.flo").symlink_to(OUTPUT)
    Path("dangling.flo").symlink_to("missing")
    for name in "reference.flo", "flow.flo", "dangling.flo":
        with pytest.raises(InputError, match="would be lost"):
            OutputWriter().check_paths([Path(name)])
    for path, message in (Path("out"), "not a regular file"), (OUTPUT / "a/b.flo", "not a directory"):
        with pytest.raises(InputError, match=message):
            OutputWriter(overwrite=True).check_paths([path])


def test_pair_ids_with_one_file_name_get_distinct_files(capsys):
    files = sequences._assign_files(["a/b_c", "a_b/c", "A_B_C", "a_b_c~2", "d"], Path(), "flo")
    assert [file.stem for file in files] == ["a_b_c", "a_b_c~2", "A_B_C~3", "a_b_c~2~2", "d"]
    assert "a_b/c is written as a_b_c~2.flo" in capsys.readouterr().err


def test_resumed_flow_keeps_a_file_that_was_edited_unless_overwrite_is_set(interrupt_run):
    write_frame_directory(Path("frames"), ["1.png", "2.png", "3.png"])
    interrupt_run(lambda: flowsiege.flow("frames", out="flows", format="flo"), 1)
    expected = flowsiege.read_flow("flows/1.flo")
    flowsiege.write_flow("flows/1.flo", torch.zeros(2, 4, 4))
    with pytest.raises(InputError, match="would be lost"):
        flowsiege.flow("frames", out="flows", format="flo")
    flowsiege.flow("frames", out="flows", format="flo", overwrite=True)
    assert flowsiege.read_flow("flows/1.flo").equal(expected)


def test_defended_frame_and_map_do_not_share_a_path():
    write_frame_directory(Path("frames"), ["1.png"])
    with pytest.raises(InputError, match="one of the maps"):
        flowsiege.defend("frames/1.png", "lgs", out="maps/marked.png", maps="maps")
