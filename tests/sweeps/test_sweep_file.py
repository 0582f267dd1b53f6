from pathlib import Path

import pytest

import flowsiege
from flowsiege import InputError
from flowsiege.sweeps.sweep_file import read_sweep


def read_values(text, key, step):
    Path("s.toml").write_bytes(text.encode())
    return [cell.settings.get(key) for cell in read_sweep(Path("s.toml")).cells if cell.step == step]


def test_an_inherited_axis_keeps_its_values():
    text = """
        grid.epsilon = [0.01, 0.02]
        step = [{ command = "train", attack = "pgd" }, { command = "perturb", weights = "@train" }]
    """
    assert read_values(text, "epsilon", "perturb") == [[0.01], [0.02]]
    text = """
        grid.defense = ["lgs", "ilp"]
        step = [{ command = "audit" }, { command = "evaluate", patch = "@audit" }]
    """
    assert read_values(text, "defense", "evaluate") == ["lgs", "ilp"]


def test_a_sources_grid_and_a_partly_overridden_compound_axis_change_nothing_else():
    text = """
        grid.steps = [5, 10]
        grid.case = [{ seed = 1, size = 50 }]
        step = [{ command = "train", grid.steps = [99] }, { command = "patch", weights = "@train" }]
    """
    assert read_values(text, "steps", "patch") == [5, 10]
    text = """
        grid.case = [{ seed = 1, size = 50 }, { seed = 2, size = 9 }]
        step = [{ command = "patch", size = 30 }]
    """
    assert (read_values(text, "seed", "patch"), read_values(text, "size", "patch")) == ([1, 2], [30, 30])


def test_a_baseline_beside_a_trained_patch_has_the_shared_axes_too():
    text = """
        grid.seed = [1, 2]
        step = [{ command = "patch" }, { command = "evaluate", grid.patch = ["@patch", "stripes"] }]
    """
    assert read_values(text, "seed", "evaluate") == [1, 2, 1, 2]


@pytest.mark.parametrize(("model", "weights"), [("raft:iterations=4", "a.pth"), ("raft-small", None)])
def test_weights_are_dropped_only_for_another_network(model, weights):
    text = f"""
        model = "raft"
        weights = "a.pth"
        step = [{{ command = "patch" }}, {{ command = "evaluate", patch = "@patch", model = "{model}" }}]
    """
    assert read_values(text, "weights", "evaluate") == [weights]


def test_a_steps_setting_overrides_the_files():
    text = """
        defense = "lgs"
        grid.network = [{ model = "raft" }, { model = "pwcnet" }]
        step = [{ command = "audit", defenses = ["ilp", "guard"], model = "dis" }]
    """
    assert (read_values(text, "defenses", "audit"), read_values(text, "model", "audit")) == (
        [["ilp", "guard"]],
        ["dis"],
    )


def test_a_step_inherits_the_areas_and_transforms_of_its_patch():
    text = """
        [[step]]
        command = "patch"
        mask = [0, 0, 8, 8]
        region = "region.png"
        frame_transforms = "custom.py:blur"
        patch_transforms = ["custom.py:fade"]
        save = "flows"

        [[step]]
        command = "evaluate"
        patch = "@patch"

        [[step]]
        command = "evaluate"
        name = "fixed"
        patch = "@patch"
        position = [0, 0]
    """
    for key in "mask", "region", "frame_transforms", "patch_transforms":
        assert read_values(text, key, "evaluate") == read_values(text, key, "patch") != [None]
    assert read_values(text, "save", "evaluate") == read_values(text, "region", "fixed") == [None]


def test_audit_takes_singular_keys_and_tables_of_labels():
    text = """
        command = "audit"
        attacks = { My-Attack = "custom.py:attack" }
        grid.threat = ["random-pose", "custom.py:Threat"]
    """
    assert read_values(text, "threats", "audit") == [["random-pose"], ["custom.py:Threat"]]
    assert read_values(text, "attacks", "audit") == [{"My-Attack": "custom.py:attack"}] * 2


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_line_end_is_read(end):
    assert read_values(f'command = "patch"{end}seed = 3{end}', "seed", "patch") == [3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('out = "runs\\test"', "forward slashes"),
        ('data = "C:\\Users"', "forward slashes"),
        ("seed\N{NO-BREAK SPACE}= 1", "no-break spaces"),
        ("crop = \N{LEFT DOUBLE QUOTATION MARK}64x64\N{RIGHT DOUBLE QUOTATION MARK}", "straight quotes"),
        ('published = [{ label = "a", value = 1, step = "evalute" }]', "Did you mean 'evaluate'"),
        ('published = [{ label = "a", value = 1, step = "evaluate", scor = "fl" }]', "Did you mean 'score'"),
    ],
)
def test_typing_errors_are_named(line, message):
    Path("s.toml").write_text(f'command = "evaluate"\n{line}', "utf-8")
    with pytest.raises(InputError, match=message):
        flowsiege.sweep("s.toml", dry_run=True)


def test_editing_a_users_file_gives_new_jobs():
    Path("s.toml").write_text('command = "evaluate"\ndefense = "custom.py:Dim"\ncrop = "64x64"')
    keys = set()
    for factor in "0.5", "0.25":
        code = f"import torch\nclass Dim(torch.nn.Module):\n    def forward(self, x): return x * {factor}"
        Path("custom.py").write_text(code)
        keys.add(flowsiege.sweep("s.toml", dry_run=True).jobs[0].key)
    assert len(keys) == 2
