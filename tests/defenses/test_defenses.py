import cv2
import numpy as np
import pytest
import torch
from helpers import TinyNet, convert_to_frames, create_frames, load_golden
from hypothesis import given
from hypothesis import strategies as st

from flowsiege import ILP, LGS, Batch, Chain, Defended, InputError
from flowsiege.backends import cache_forward
from flowsiege.defenses.detection import find_suspicious_blocks
from flowsiege.defenses.registry import DEFENSES, load_defense
from flowsiege.io.images import to_uint8

BLOCK_DETECTORS = pytest.mark.parametrize("defense", [LGS(), ILP()], ids=["lgs", "ilp"])


def create_noisy_frames(count=1, top=20, left=30):
    image = create_frames(count=count)[0]
    image[..., top : top + 24, left : left + 24] = torch.rand(count, 3, 24, 24)
    return image


def test_magnitudes_outputs_and_masks_match_the_reference():
    expected = load_golden("defenses")
    image = convert_to_frames(expected.pop("image"))
    for name, defense in ("first_order", LGS()), ("second_order", ILP()):
        torch.testing.assert_close(
            defense.maps(image)["magnitude"][0, 0], expected.pop(name), atol=1e-6, rtol=0
        )
    assert len(expected) == 6
    for name, array in expected.items():
        block, overlap, threshold, strength = (part[1:] for part in name.split("_")[-4:])
        defense = load_defense(
            f"{name[:3]}:block={block},overlap={overlap},threshold={threshold},strength={strength}"
        )
        if name.startswith("lgs"):
            torch.testing.assert_close(defense(image)[0], array, atol=2e-6, rtol=0)
        else:
            assert torch.equal(defense.maps(image)["marked"][0, 0] > 0, array)


@given(st.integers(9, 40), st.integers(9, 40), st.integers(1, 9), st.integers(1, 9))
def test_blocks_follow_the_definition(height, width, block, stride):
    stride = min(stride, block)
    magnitude = np.random.default_rng(height).random((height, width))
    rows, columns = (block - height) % stride, (block - width) % stride
    padded = np.pad(magnitude, [(n // 2, n - n // 2) for n in (rows, columns)], mode="reflect")
    expected = np.zeros_like(padded)
    for y in range(0, len(padded) - block + 1, stride):
        for x in range(0, padded.shape[1] - block + 1, stride):
            if padded[y : y + block, x : x + block].mean() > 0.55:
                expected[y : y + block, x : x + block] = 1
    actual = find_suspicious_blocks(torch.from_numpy(magnitude)[None, None], block, stride, 0.55)
    assert np.array_equal(actual[0, 0], expected[rows // 2 :, columns // 2 :][:height, :width])


def test_ilp_matches_opencv_and_preserves_unmarked_pixels():
    image = create_noisy_frames()
    marked, defended = ILP().maps(image)["marked"][0, 0] > 0, ILP()(image)
    expected = cv2.inpaint(to_uint8(image[0]), marked.byte().numpy(), 5, cv2.INPAINT_TELEA)
    assert marked[24:40, 34:50].all()
    assert np.array_equal(to_uint8(defended[0]), expected)
    assert torch.equal(defended[..., ~marked], image[..., ~marked])


def test_ilp_passes_the_gradient_of_unmarked_pixels_only():
    image = create_noisy_frames().requires_grad_()
    ILP()(image).sum().backward()
    assert torch.equal(image.grad, (1 - ILP().maps(image)["marked"]).expand_as(image))


def test_lgs_gradient_flows_through_frame_and_magnitude():
    image = torch.rand(1, 3, 9, 10, dtype=torch.float64, requires_grad=True)
    defense = LGS(block=4, overlap=1, threshold=0.53, strength=1.3)
    assert 0 < defense.maps(image)["blocks"].mean() < 1
    assert torch.autograd.gradcheck(defense, image)


@BLOCK_DETECTORS
def test_a_batch_equals_single_frames(defense):
    images = create_noisy_frames(3) * torch.tensor([1, 0.5, 0.2]).view(3, 1, 1, 1)
    torch.testing.assert_close(defense(images), torch.cat([defense(image[None]) for image in images]))


@BLOCK_DETECTORS
@pytest.mark.parametrize("level", [0.0, 0.37, 1.0])
def test_a_flat_frame_passes_unchanged_with_a_finite_gradient(defense, level):
    image = torch.full((1, 3, 40, 50), level, requires_grad=True)
    defended = defense(image)
    defended.sum().backward()
    assert torch.equal(defended, image)
    assert torch.equal(image.grad, torch.ones_like(image))


@pytest.mark.parametrize(("threshold", "fraction_range"), [(0, (0.999, 1)), (0.15, (0.05, 0.9)), (1, (0, 0))])
def test_ilp_output_is_in_range_for_full_partial_and_empty_masks(threshold, fraction_range):
    image = torch.rand(1, 3, 64, 96) if threshold == 0 else create_noisy_frames(top=0, left=0)
    defense = ILP(threshold=threshold, strength=1000)
    assert fraction_range[0] <= defense.maps(image)["marked"].mean() <= fraction_range[1]
    assert 0 <= defense(image).min() <= defense(image).max() <= 1


def test_chained_defenses_follow_the_chain_rule():
    first, second = LGS(strength=0.7), ILP()
    image = create_noisy_frames().requires_grad_()
    weights = torch.randn(1, 3, 64, 96)
    (chained,) = torch.autograd.grad(load_defense("lgs:strength=0.7+ilp")(image), image, weights)
    intermediate = first(image)
    (expected,) = torch.autograd.grad(
        intermediate, image, weights * (1 - second.maps(intermediate)["marked"])
    )
    torch.testing.assert_close(chained, expected)

    nested, flat = Defended(Defended(TinyNet(), second), first), Defended(TinyNet(), Chain(first, second))
    torch.testing.assert_close(*(torch.autograd.grad(m(image, image).sum(), image) for m in (nested, flat)))


@BLOCK_DETECTORS
def test_cached_clean_flow_is_that_of_the_defended_frames(compact, defense):
    frame1, frame2 = create_noisy_frames(), create_noisy_frames()
    forward = cache_forward(Defended(compact, defense), Batch(frame1, frame2))
    torch.testing.assert_close(
        forward.clean_flow, compact(defense(frame1), defense(frame2)), atol=1e-3, rtol=0
    )


def test_settings_ignore_case_and_whitespace_and_round_trip():
    defense = load_defense(" LGS : Threshold = 0.1 , strength=2.3e+0, ")
    assert defense.format_settings() == "lgs:block=15,overlap=5,threshold=0.1,strength=2.3"
    assert load_defense(defense.format_settings()).threshold == 0.1


@pytest.mark.parametrize("name", DEFENSES)
def test_every_registered_defense_loads_from_its_formatted_settings(name):
    defense = load_defense(name)
    assert (defense.name, defense.is_described) == (name, True)
    assert load_defense(defense.format_settings()).settings == defense.settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lsg", "Unknown defense 'lsg'"),
        ("lgs:treshold=1", "Did you mean 'threshold'"),
        ("lgs:threshold=0,1", "decimal points"),
        ("lgs:threshold=15", "less than or equal to 1"),
        ("ilp:block=8", "overlap .8. must be smaller"),
        ("ilp:strength=nan", "finite"),
        ("lgs:block=9,block=7", "twice"),
        ("", "Unknown defense"),
    ],
)
def test_invalid_settings_raise(text, message):
    with pytest.raises(InputError, match=message):
        load_defense(text)
