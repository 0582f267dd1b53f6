import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_shared_path
from PIL import Image

from flowsiege import InputError, export, read_patch
from flowsiege.io.patches import add_disc_alpha

COLORS = np.random.default_rng(0).integers(0, 256, (3, 20, 20), np.uint8)
DISC = add_disc_alpha(torch.from_numpy(COLORS) / 255)


@pytest.mark.parametrize("array", [COLORS, COLORS.transpose(1, 2, 0), COLORS[None] / 255, DISC[None].numpy()])
def test_arrays_of_other_tools_give_the_same_patch(array):
    np.save("patch.npy", array)
    torch.testing.assert_close(read_patch("patch.npy"), DISC)


def test_flowattacks_pickled_array_is_read_and_clipped():
    torch.save(COLORS[None] / 100, "patch_epoch_3", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_patch("patch_epoch_3")[:3], (DISC[:3] * 2.55).clamp(0, 1))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (COLORS * 1.0, "Divide"),
        (COLORS[0], "shape"),
        (COLORS * np.nan, "nan"),
        (np.array([{}]), "numbers"),
    ],
)
def test_other_arrays_are_rejected(array, message):
    np.save("patch.npy", array)
    with pytest.raises(InputError, match=message):
        read_patch("patch.npy")


def test_published_patches_are_discs():
    assert read_patch(get_shared_path("data/patches/ranjan2019/Upatch1.png")).shape == (4, 58, 58)
    published = read_patch(get_shared_path("data/patches/detection_defenses/RAFT_none.png"))
    assert published[3].equal(add_disc_alpha(published[:3])[3])


@pytest.mark.parametrize("width", ["25.4cm", "254 mm", "10in", "25,4 CM"])
def test_prints_have_the_physical_width(width):
    image = Image.open(export(DISC, width=width, out="print.png"))
    assert image.width / image.info["dpi"][0] == pytest.approx(10, rel=1e-3)
    step = image.width // 20
    assert np.array_equal(np.asarray(image)[::step, ::step, :3], COLORS.transpose(1, 2, 0))
    page = re.search(rb"MediaBox \[ 0 0 ([\d.]+)", export(DISC, width=width, out="print.pdf").read_bytes())
    assert float(page[1]) == pytest.approx(72 * 10.8)  # with its margins


@pytest.mark.parametrize("width", ["20", "0cm", "9m", "1,000mm"])
def test_unclear_widths_are_rejected(width):
    with pytest.raises(InputError, match="as in 20cm"):
        export(DISC, width=width, out="print.pdf")
    assert not Path("print.pdf").exists()


def test_a_saved_tensor_in_0_to_255_is_not_clipped_to_white():
    torch.save(255 * torch.rand(3, 8, 8), "patch.pth")
    with pytest.raises(InputError, match="Divide 0-255"):
        read_patch("patch.pth")
