import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from helpers import convert_to_frames, create_scene, load_golden, save_image
from PIL import Image, ImageOps

from flowsiege import InputError, read_image, read_patch
from flowsiege.io.color import render_flow
from flowsiege.io.patches import add_disc_alpha, encode_patch, round_to_8_bits

RGB = create_scene()[0]


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("P", "a.png"),
        ("LA", "a.png"),
        ("RGBA", "a.png"),
        ("RGB", "a.ppm"),
        ("1", "a.png"),
        ("RGB", "Straße 東京 é.PNG"),
        ("RGB", "a.jpg"),
        ("RGB", "a.tif"),
        ("RGB", "a.bmp"),
    ],
)
def test_every_kind_of_image_reads_as_its_rgb_equivalent(tmp_path, mode, name):
    Image.fromarray(RGB).convert(mode).save(tmp_path / name)
    with Image.open(tmp_path / name) as saved:
        expected = convert_to_frames(np.array(saved.convert("RGB")))[0]
    torch.testing.assert_close(
        read_image(tmp_path / name), expected, atol=2 / 255 * name.endswith("jpg"), rtol=0
    )


def test_sixteen_bits_are_kept(tmp_path):
    deep = np.random.default_rng(0).integers(0, 65536, (8, 9, 3), np.uint16)
    expected = torch.from_numpy(deep / 65535).permute(2, 0, 1).float()
    torch.testing.assert_close(read_image(save_image(tmp_path / "deep.png", deep)), expected)


@pytest.mark.parametrize("name", ["phone.jpg", "phone.png"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / name, exif=exif, quality=100, subsampling=0)
    torch.testing.assert_close(read_image(tmp_path / name), convert_to_frames(RGB)[0], atol=0.02, rtol=0)


def create_samples(channel_count, max_value):
    dtype = np.uint8 if max_value < 256 else np.uint16
    return np.random.default_rng(0).integers(0, max_value, (21, 37, channel_count), dtype, endpoint=True)


def assert_image_equal(actual, expected, tolerance=1e-5):
    """Compare a (C,H,W) tensor with an (H,W,C or 1) array in [0,1]."""
    expected = torch.from_numpy(expected).permute(2, 0, 1).float().expand(len(actual), -1, -1)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def overwrite_tags(name, **values):
    with tifffile.TiffFile(name, mode="r+") as file:
        for tag, value in values.items():
            file.pages.first.tags[tag].overwrite(value)


def recompress_as_lzw(name):
    """Replace the Deflate segments of a TIFF file by LZW segments that Pillow encodes."""
    content, offsets, byte_counts = Path(name).read_bytes(), [], []
    with tifffile.TiffFile(name) as file:
        page = file.pages.first
    for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=True):
        data = zlib.decompress(content[offset : offset + byte_count])
        Image.frombytes("L", (len(data), 1), data).save("row.tif", compression="tiff_lzw")
        with tifffile.TiffFile("row.tif") as file:
            (start,), (size,) = file.pages.first.dataoffsets, file.pages.first.databytecounts
        offsets.append(len(content))
        byte_counts.append(size)
        content += Path("row.tif").read_bytes()[start : start + size]
    Path(name).write_bytes(content)
    kind = "Tile" if page.is_tiled else "Strip"
    overwrite_tags(name, Compression=5, **{f"{kind}Offsets": offsets, f"{kind}ByteCounts": byte_counts})


@pytest.mark.parametrize("max_value", [1, 15, 100, 255, 256, 1023, 65535])
@pytest.mark.parametrize(("variant", "channel_count"), [(2, 1), (3, 3), (5, 1), (6, 3)])
def test_netpbm_is_scaled_by_maxval(variant, channel_count, max_value):
    samples = create_samples(channel_count, max_value)
    if variant < 5:
        data = " ".join(map(str, samples.ravel())).encode()
    else:
        data = samples.astype(samples.dtype.newbyteorder(">")).tobytes()
    Path("a.ppm").write_bytes(f"P{variant}\n# 1 2 3\n37 21 # size\n{max_value}\n".encode() + data)
    assert_image_equal(read_image("a.ppm"), samples / max_value)


@pytest.mark.parametrize("max_value", [255, 65535])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("compression", ["lzma", "lzw"])
@pytest.mark.parametrize(
    "layout",
    [{"rowsperstrip": 8}, {"tile": (16, 16), "predictor": True, "byteorder": ">"}, {"bigtiff": True}],
)
def test_tiff_layouts_are_decoded_exactly(max_value, planar, compression, layout):
    samples = create_samples(4, max_value)
    tifffile.imwrite(
        "a.tif",
        samples.transpose(2, 0, 1) if planar else samples,
        photometric="rgb",
        planarconfig="separate" if planar else "contig",
        compression="zlib" if compression == "lzw" else compression,
        **layout,
    )
    if compression == "lzw":
        recompress_as_lzw("a.tif")
    assert_image_equal(read_patch("a.tif"), samples / max_value)
    assert_image_equal(read_image("a.tif"), samples[..., :3] / max_value)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "CMYK"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw", "packbits", "zstd"])
def test_tiff_color_modes_equal_rgb(mode, compression):
    image = Image.fromarray(create_samples(3, 255)).convert(mode)
    image.save("a.tif", compression=compression)
    assert_image_equal(read_image("a.tif"), np.array(image.convert("RGB")) / 255)


@pytest.mark.parametrize(("mode", "compression"), [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("1", "group4")])
def test_tiff_image_codecs_are_decoded(mode, compression):
    image = Image.fromarray(cv2.blur(RGB, (9, 9))).convert(mode)
    image.transpose(Image.Transpose.ROTATE_90).save("a.tif", compression=compression, tiffinfo={274: 6})
    assert_image_equal(read_image("a.tif"), np.array(image.convert("RGB")) / 255, tolerance=0.1)


@pytest.mark.parametrize("bits", [4, 10, 12, 16])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_gray_tiff_is_scaled_by_bit_depth(bits, photometric):
    samples = create_samples(1, 2**bits - 1)
    digits = (samples >> np.arange(bits)[::-1] & 1).reshape(21, -1)
    tifffile.imwrite("a.tif", np.packbits(digits, axis=1), photometric=photometric, byteorder=">")
    overwrite_tags("a.tif", ImageWidth=37, BitsPerSample=bits)
    expected = samples / (2**bits - 1)
    assert_image_equal(read_image("a.tif"), 1 - expected if photometric == "miniswhite" else expected)


def test_premultiplied_tiff_alpha_is_removed():
    samples = np.full((8, 8, 4), (10, 20, 30, 51), np.uint8)
    tifffile.imwrite("a.tif", samples, photometric="rgb", extrasamples=["assocalpha"])
    assert_image_equal(read_patch("a.tif"), np.full((8, 8, 4), (50, 100, 150, 51)) / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.webp", {"lossless": True, "exact": True}),
        ("a.tif", {}),
        ("a.tif", {"compression": "tiff_lzw"}),
    ],
)
def test_orientation_applies_to_frames_and_patches(name, options, orientation):
    image = Image.fromarray(create_samples(4, 255))
    image.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(image)) / 255
    image.save(name, exif=image.getexif(), **options)
    assert_image_equal(read_patch(name), expected)
    assert_image_equal(read_image(name), expected[..., :3])


def test_png_orientation_after_pixel_data_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 3
    data = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))
    content = save_image(Path("a.png"), RGB).read_bytes()
    Path("a.png").write_bytes(content[:-12] + chunk + content[-12:])
    assert_image_equal(read_image("a.png"), RGB[::-1, ::-1] / 255)


def test_unsupported_encodings_are_named():
    tifffile.imwrite("codec.tif", RGB)
    overwrite_tags("codec.tif", Compression=50002)
    tifffile.imwrite("float.tif", np.zeros((8, 8), np.float32))
    Path("phone.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    for name, feature in ("codec.tif", "JPEGXL"), ("float.tif", "float32"), ("phone.jpg", "HEIF"):
        with pytest.raises(InputError, match=f"{feature}.*not supported"):
            read_image(name)


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg", "cut.ppm", "cut.tif", "cut.webp"])
def test_a_truncated_image_is_rejected_by_name_and_in_one_message(tmp_path, capfd, name):
    path = save_image(tmp_path / name, RGB)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"{name} is not an image, or is cut off"):
        read_image(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("side", [10_000, 40_000])
def test_a_huge_header_is_rejected_before_decoding(tmp_path, side):
    content = bytearray(save_image(tmp_path / "big.png", RGB).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "big.png").write_bytes(content)
    with pytest.raises(InputError, match=r"big\.png claims"):
        read_image(tmp_path / "big.png")


def test_a_patch_without_alpha_is_a_disc(tmp_path):
    alpha = read_patch(save_image(tmp_path / "patch.png", RGB[:50, :50]))[3]
    assert (alpha[0, 0], alpha[25, 25], alpha[0, 25]) == (0, 1, 1)
    assert alpha.sum() == pytest.approx(np.pi * 25**2, rel=0.01)


def test_a_saved_patch_survives_a_round_trip(tmp_path):
    patch = round_to_8_bits(add_disc_alpha(torch.rand(3, 20, 20)))
    (tmp_path / "patch.png").write_bytes(encode_patch(patch))
    assert torch.equal(read_patch(tmp_path / "patch.png"), patch)


def test_colors_match_the_reference():
    ops = load_golden("ops")
    assert np.abs(render_flow(ops["flow"], 8).astype(int) - ops["colour"].numpy()).max() <= 1


def test_noise_on_a_static_scene_stays_unsaturated_and_unknown_flow_is_black():
    flow = 0.05 * torch.randn(2, 20, 20)
    assert render_flow(flow).min() > 220
    flow[:, 0, 0] = torch.nan
    assert render_flow(flow)[0, 0].tolist() == [0, 0, 0]
