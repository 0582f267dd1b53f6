import io

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_OPTIONS,
    TinyNet,
    convert_to_frames,
    create_frames,
    create_scene,
    save_image,
)
from PIL import Image
from skimage.restoration import denoise_tv_chambolle
from torch import nn

import flowsiege
from flowsiege import JPEG, TV, Batch, Defended, Foreign, Guard
from flowsiege.attacks.patterns import create_pattern
from flowsiege.defenses.encoders import find_matching_features
from flowsiege.ops.limiting import limit_norm
from flowsiege.transforms import composite_patches, create_pose

CLEAN = Batch(*create_frames(3, (256, 512)), ("a",))
STRIPES = create_pattern("stripes:size=80,width=4,angle=90")


def apply_stripes():
    pose = torch.from_numpy(create_pose(STRIPES.shape[1:], 100, 200))
    return composite_patches(STRIPES[None], CLEAN.frame1, CLEAN.frame2, pose[None, None, None])


def test_limit_norm_clips_large_norms_with_an_exact_gradient():
    features = torch.tensor([[3.0, 0.3], [-4, 0.4]], dtype=torch.float64).view(1, 2, 1, 2).requires_grad_()
    assert limit_norm(features, 1).flatten().tolist() == pytest.approx([0.6, 0.3, -0.8, 0.4])
    assert torch.autograd.gradcheck(limit_norm, (features, 1.0))


class Stacking(nn.Module):
    """A user's network that encodes both frames as one batch, after subtracting their common mean."""

    def __init__(self):
        super().__init__()
        self.early, self.late = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 1)
        self.context, self.head = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(16, 8, 1)

    def forward(self, frame1, frame2):
        both = torch.cat([frame1, frame2]) - (frame1 + frame2).mean() / 2
        a, b = self.late(self.early(both)).chunk(2)
        flow = self.head(torch.cat([a * b, self.context(frame1)], 1))[:, :2]
        return nn.functional.interpolate(flow, frame1.shape[2:])


@pytest.mark.parametrize(
    ("model", "layer"),
    [("flownetc-compact", "conv3"), ("robust-flownetc-compact", "convs3"), (Stacking, "module.late")],
)
def test_the_matched_features_are_found_in_any_network(model, layer):
    network = flowsiege.load_model(model) if isinstance(model, str) else Foreign(model())
    assert list(find_matching_features(network, "cpu")) == [network.get_submodule(layer)]


def test_guard_reduces_deviation_marks_the_patch_and_preserves_the_network(compact):
    guarded = Defended(compact, Guard())
    attacked = apply_stripes()
    before = compact(CLEAN.frame1, CLEAN.frame2)
    undefended_deviation, defended_deviation = (
        (model(attacked.frame1, attacked.frame2) - model(CLEAN.frame1, CLEAN.frame2))
        .norm(dim=1)[attacked.mask]
        .mean()
        for model in (compact, guarded)
    )
    assert defended_deviation < 0.6 * undefended_deviation
    marked = guarded.suspected(attacked.frame1)[:, 0]
    assert marked[~attacked.mask].mean() > 0.5
    unpatched = guarded.suspected(CLEAN.frame1)[:, 0]
    assert unpatched.mean() < 0.01
    marked[:, 60:220, 160:320] = unpatched[:, 60:220, 160:320]  # the patch, and 40 px around it
    torch.testing.assert_close(marked, unpatched)
    assert compact(CLEAN.frame1, CLEAN.frame2).equal(before)


@pytest.mark.parametrize("model", [TinyNet(), "dis", "spynet", "robust-flownetc-compact"])
def test_a_no_op_guard_preserves_deviation_and_warns(model):
    model = flowsiege.load_model(model, "random") if model == "spynet" else model
    result = flowsiege.audit(model, defenses="guard", **QUICK_OPTIONS | {"steps": 1})
    assert result.row("guard", "adaptive").deviation == result.row("none", "patch").deviation
    assert any("guard changes nothing" in warning for warning in result.warnings)


def test_features_that_stripes_do_not_inflate_are_limited_only_on_request():
    network = flowsiege.load_model("robust-flownetc-compact")
    pair = create_frames()
    assert Defended(network, Guard())(*pair).equal(network(*pair))
    assert not Defended(network, Guard(inflation=0))(*pair).equal(network(*pair))


def test_limits_follow_the_weights_inside_a_sequential():
    network = flowsiege.load_model()
    guarded = Defended(network, nn.Sequential(nn.Identity(), Guard()))
    pair = create_frames()
    assert not guarded(*pair).equal(network(*pair))
    network.conv3[0].weight.mul_(0.5)
    assert guarded(*(frame.double() for frame in pair)).equal(Defended(network, Guard())(*pair))


def test_defend_writes_the_marked_map(run_cli, tmp_path):
    attacked = apply_stripes().frame1
    image = save_image(tmp_path / "a.png", (attacked[0].permute(1, 2, 0) * 255).round().byte().numpy())
    assert run_cli("defend", image, "--defense", "guard", "--out", "b.png", "--maps", "maps")[0] == 0
    marked = flowsiege.read_image("maps/marked.png")
    assert (marked[0, 140, 240] > 0.5, marked[0, 30, 30]) == (True, 0)


def test_jpeg_matches_pillow_with_an_identity_gradient():
    image = create_scene()[0]
    file = io.BytesIO()
    Image.fromarray(image).save(file, "jpeg", quality=30)
    frame = convert_to_frames(image).requires_grad_()
    defended = JPEG()(frame)
    assert (defended - convert_to_frames(np.array(Image.open(file)))).abs().mean() < 0.5 / 255
    assert (defended - frame).abs().mean() > 1 / 255
    assert torch.autograd.grad(defended.sum(), frame)[0].eq(1).all()


def test_total_variation_matches_scikit_image():
    frame = convert_to_frames(create_scene()[0]).double()
    expected = denoise_tv_chambolle(frame[0].numpy(), 0.1, eps=0, max_num_iter=11, channel_axis=0)
    torch.testing.assert_close(TV()(frame)[0], torch.from_numpy(expected).clamp(0, 1), atol=1e-5, rtol=0)
    flat = torch.full((1, 3, 8, 8), 0.5, requires_grad=True)
    assert torch.autograd.grad(TV()(flat).sum(), flat)[0].isfinite().all()
