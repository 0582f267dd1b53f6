import pytest
import torch
from helpers import QUICK_OPTIONS, TinyNet, Wrapper, write_kitti_directory

import flowsiege
from flowsiege import ILP, LGS, Batch, Guard, InputError
from flowsiege.attacks import AttackResult
from flowsiege.attacks.context import open_training_set
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.config.attacks import PatchConfig
from flowsiege.defenses.registry import load_defense
from flowsiege.evaluation.setup import Components
from flowsiege.io.patches import read_pose
from flowsiege.structures.threats import PATCH_THREATS, FixedPose
from flowsiege.transforms import create_alpha

OPTIONS = QUICK_OPTIONS | {"report": False}
THREATS = ["random-pose", "fixed-pose", "moving"]


def test_the_default_audit_has_each_threat_model_with_its_control_and_its_finding():
    result = flowsiege.audit(TinyNet(), defenses=["lgs"], **QUICK_OPTIONS | {"steps": 30})
    attacked = [row for row in result.rows if row.attack != "none"]
    assert [row.settings["threat"] for row in attacked] == [threat for threat in THREATS for _ in range(9)]
    assert [row.attack for row in attacked if row.defense == "lgs"] == 3 * [
        "noise",
        "stripes",
        "blind",
        "patch",
        "adaptive",
    ]
    assert result.row("lgs", "adaptive") is result.row("lgs", "adaptive", threat="random-pose")
    assert [f.threat for f in result.findings if f.outcome] == ["all", *THREATS]
    assert all(f.threat in f.headline for f in result.findings if f.threat != "all")
    assert result.cost.steps == 2 * (30 + 6)
    page = (result.folder / "report.html").read_text()
    assert page.index('id="overview"') < page.index('id="verdict"')
    assert all(meaning in page for meaning in PATCH_THREATS.values())
    assert "adaptive against lgs (moving)" in page


@pytest.mark.parametrize("threat", THREATS[1:])
def test_a_stored_patch_is_evaluated_at_the_pose_that_it_was_trained_for(threat):
    trained = flowsiege.patch(threat=threat, **OPTIONS | {"steps": 40})
    pose = read_pose(trained.folder / "patch.png")
    evaluated = flowsiege.evaluate(patch=trained.folder / "patch.png", crop="64x128", limit=2, report=False)
    assert any(pose.shift) == (threat == "moving")
    assert trained.summary["poses"] == evaluated.summary["poses"]
    assert trained.summary["poses"][0]["position"] == list(pose.position)
    for attack in "noise", "patch":
        assert evaluated.row(attack=attack, threat=threat).deviation == trained.row(attack=attack).deviation


def test_a_patch_without_a_pose_gets_a_better_one_than_the_center():
    options = {"patch": "stripes:size=16", "crop": "64x256", "limit": 2, "report": False}
    centered = flowsiege.evaluate(position=(24, 120), **options)
    chosen = flowsiege.evaluate(threat="fixed-pose", **options)
    assert centered.rows[-1].threat == "fixed-pose"
    assert chosen.rows[-1].deviation >= centered.rows[-1].deviation
    assert "pose-chosen-on-evaluated-pairs" in [diagnostic.code for diagnostic in chosen.diagnostics]


def test_a_given_position_holds_in_both_threat_models():
    result = flowsiege.audit(TinyNet(), defenses=[], position=(8, 20), save=["poses"], **OPTIONS)
    samples = [sample for sample in result.samples if sample.threat != "random-pose"]
    assert len(samples) == 2 * 2 * 4
    for sample in samples:
        assert result.load_tensors(sample)["poses"][0, 0, 0, :2, 2].tolist() == [20, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threat": "random-pose", "position": (0, 0)}, "needs .*fixed-pose"),
        ({"threat": "fixed-pose", "shift": (0, 8)}, "needs .*moving"),
        ({"shift": (0, 51)}, "at most 50 px"),
        ({"position": (60, 0)}, "does not fit inside frames of 64x128"),
        ({"threat": "moving", "motion": "random"}, "no random motion"),
        ({"threat": "fixed"}, "Did you mean 'fixed-pose'"),
        ({"per_pair": True}, "trains once on each evaluated pair"),
    ],
)
def test_contradictory_options_are_refused_before_any_work(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        flowsiege.patch(TinyNet(), **OPTIONS | options)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("checkpoints", [2, 50])
def test_an_interrupted_search_for_a_moving_patch_resumes_exactly(checkpoints, interrupt_run):
    options = OPTIONS | {"threat": "moving", "steps": 160, "crop": "64x192", "train_crop": None}
    expected = flowsiege.patch(TinyNet(), out="whole", **options)
    interrupt_run(lambda: flowsiege.patch(TinyNet(), out="resumed", **options), checkpoints)
    resumed = flowsiege.patch(TinyNet(), out="resumed", **options)
    assert (resumed.rows, resumed.summary, resumed.cost.passes) == (expected.rows, expected.summary, 160)


def test_per_pair_attacks_every_pair_with_its_own_patch_and_resumes(tmp_path, interrupt_run):
    options = {"data": write_kitti_directory(tmp_path / "kitti"), "size": 16, "steps": 20, "per_pair": True}
    options |= {"position": (8, 20), "save": ["frames"]}
    result = flowsiege.patch(out="whole", **options)
    patches = [
        result.load_tensors(s)["frame1"][..., 12:20, 24:32] for s in result.samples if s.attack == "patch"
    ]
    assert len(patches) == 3
    assert not patches[0].allclose(patches[1], atol=0.05)
    assert result.row(attack="patch").deviation > result.row(attack="noise").deviation
    assert result.cost.passes == 3 * 20
    assert "for each pair" in result.findings[0].headline
    interrupt_run(lambda: flowsiege.patch(out="resumed", **options), 2)
    resumed = flowsiege.patch(out="resumed", **options)
    assert (resumed.rows, resumed.cost.passes, resumed.warnings) == (result.rows, 60, result.warnings)


@pytest.mark.parametrize(
    ("defense", "threat"), [(LGS(), "random-pose"), (ILP(), "fixed-pose"), (Guard(), "moving")]
)
def test_a_wrapped_defense_gets_the_attack_of_the_built_in_one(defense, threat):
    options = OPTIONS | {"threat": threat, "steps": 40, "size": 24, "crop": "64x192", "train_crop": "64x192"}
    built_in, wrapped = (flowsiege.patch(defense=given, **options) for given in (defense, Wrapper(defense)))
    torch.testing.assert_close(wrapped.rows[-1].deviation, built_in.rows[-1].deviation, rtol=1e-4, atol=0)


def test_a_custom_attack_is_evaluated_at_the_pose_that_it_returns():
    def attack(model, data):
        return AttackResult(patch=torch.ones(4, 8, 8), pose=FixedPose((3, 5), (0, 16)))

    result = flowsiege.patch(TinyNet(), attacks={"mine": attack}, save=["poses"], **OPTIONS)
    assert result.load_tensors(result.samples[-1])["poses"][0, 0, :, :2, 2].tolist() == [[5, 3], [21, 3]]


@pytest.mark.parametrize(("defense", "expected"), [(LGS(), (440, 1024)), (Wrapper(LGS()), (1080, 1920))])
def test_only_built_in_code_is_attacked_on_the_center_of_large_frames(compact, defense, expected):
    pair = Batch(*torch.zeros(2, 1, 3, 1080, 1920), ("pair",))
    training_set = open_training_set([(pair.frame1[0], pair.frame2[0])])
    config, components = PatchConfig(threat="moving"), Components(alpha=create_alpha(100))
    plan = PatchPlan(config, components, training_set, compact, pair, [load_defense(defense)])
    assert plan.get_samplers("moving")[0].size == expected
