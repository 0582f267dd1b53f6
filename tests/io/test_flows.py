import struct

import cv2
import h5py
import numpy as np
import pytest
import torch
from helpers import create_scene, save_image

from flowsiege import InputError, read_flow, write_flow
from flowsiege.io.flows import FORMATS


@pytest.mark.parametrize("suffix", FORMATS)
def test_values_and_unknown_pixels_survive_a_round_trip(tmp_path, suffix):
    flow = (torch.randn(2, 5, 7) * 640).round() / 64
    flow[:, 1, 2] = torch.nan
    write_flow(tmp_path / f"flow{suffix.upper()}", flow)
    torch.testing.assert_close(
        read_flow(tmp_path / f"flow{suffix.upper()}"), flow, equal_nan=True, atol=0, rtol=0
    )


def test_flo_agrees_with_opencv(tmp_path):
    flow = torch.randn(2, 5, 7)
    write_flow(tmp_path / "ours.flo", flow)
    assert np.array_equal(cv2.readOpticalFlow(str(tmp_path / "ours.flo")), flow.permute(1, 2, 0))


def test_kitti_channels_are_u_v_valid(tmp_path):
    levels = np.array([[[32768 + 64, 32768 - 128, 1], [5, 5, 0]]], np.uint16)
    flow = read_flow(save_image(tmp_path / "flow.png", levels))
    assert flow[:, 0, 0].tolist() == [1, -2]
    assert flow[:, 0, 1].isnan().all()


def test_nan_infinity_and_huge_values_are_unknown(tmp_path):
    values = np.array([[[np.nan, 0], [0, np.inf], [1e10, 1e10], [3, 4]]], np.float32)
    cv2.writeOpticalFlow(str(tmp_path / "flow.flo"), values)
    assert read_flow(tmp_path / "flow.flo").isnan().all(0)[0].tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PIEH" + struct.pack("<ii", 4, 4) + bytes(100), "is damaged"),
        (b"PIEH" + struct.pack("<ii", 40000, 25000), "claims 25000x40000"),
        (b"PIEH" + struct.pack("<ii", -4, -4) + bytes(128), "claims -4x-4"),
        (b"", "is not a .flo"),
    ],
)
def test_damaged_flo_is_rejected_by_name(tmp_path, content, message):
    (tmp_path / "bad.flo").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.flo {message}"):
        read_flow(tmp_path / "bad.flo")


def test_an_eight_bit_png_is_not_kitti_flow(tmp_path):
    with pytest.raises(InputError, match=r"shown\.png has 3 channel\(s\) of 8 bits"):
        read_flow(save_image(tmp_path / "shown.png", create_scene()[0]))


def test_a_pickled_array_is_rejected(tmp_path):
    np.save(tmp_path / "flow.npy", np.array([{"a": 1}]))
    with pytest.raises(InputError, match="not a NumPy array of numbers"):
        read_flow(tmp_path / "flow.npy")


@pytest.mark.parametrize(("scale", "dtype"), [("-1.0", "<f4"), ("1", ">f4"), ("-1.000000\r", "<f4")])
def test_pfm_in_both_byte_orders_is_read_from_the_bottom(tmp_path, scale, dtype):
    rows = np.array([[[1, 2, 0]], [[3, -4, 0]]], dtype)
    (tmp_path / "a.pfm").write_bytes(f"PF\n1 2\n{scale}\n".encode() + rows.tobytes())
    assert read_flow(tmp_path / "a.pfm").tolist() == [[[3], [1]], [[-4], [2]]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pfm", b"PF\n40000 40000\n-1\n", "limit"),
        ("a.pfm", b"PF\n4 4\n-1\n1234", "damaged"),
        ("a.pfm", b"Pf\n1 1\n-1\n1234", "disparity"),
        ("a.pfm", b"", "cut off"),
        ("a.flo5", b"\x89HDF\r\n\x1a\n", "cut off"),
    ],
)
def test_bad_pfm_and_flo5_files_are_rejected_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_flow(tmp_path / name)


def test_flo5_is_checked_before_it_is_read(tmp_path):
    with h5py.File("huge.flo5", "w") as huge, h5py.File("link.flo5", "w") as link:
        huge.create_dataset("flow", (40000, 40000, 2), "f4", compression="gzip")
        link["flow"] = h5py.ExternalLink("huge.flo5", "flow")
    for name, message in ("huge.flo5", "limit"), ("link.flo5", "no dataset"):
        with pytest.raises(InputError, match=message):
            read_flow(name)
