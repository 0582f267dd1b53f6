import random
import struct
import tarfile
import zipfile
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from helpers import write_frame_directory

import flowsiege
from flowsiege import InputError, open_data
from flowsiege.commands.flow import sequences
from flowsiege.datasets import splits
from flowsiege.io import video_index
from flowsiege.io.videos import Video
from flowsiege.runs.locking import lock_directory


def write_indexed_video(path, count=200, codec="libx264", has_variable_rate=False, **options):
    """Each frame shows its index in binary, as stripes."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "30"})
        stream.codec_context.height, stream.codec_context.width = 32, 128
        for index in range(count):
            bits = (index >> np.arange(8) & 1).repeat(16).astype(np.uint8) * 255
            frame = av.VideoFrame.from_ndarray(np.tile(bits[:, None], (32, 1, 3)), "rgb24")
            frame.pts, frame.time_base = index + has_variable_rate * 3 * max(0, index - 20), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def decode_frame_index(frame):
    return int(((frame[16, 8::16, 0] > 128) << np.arange(8)).sum())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("vidéo 東京.MOV", {"has_variable_rate": True}),
        ("a.mkv", {"has_variable_rate": True}),
        ("a.ts", {}),
        ("a.avi", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.mpg", {"codec": "mpeg2video"}),
    ],
)
def test_frames_are_the_same_in_any_order(name, options):
    video = Video(write_indexed_video(name, **options))
    order = [*range(200), *random.Random(0).sample(range(200), 30), 199, 0]
    assert len(video) == 200
    assert [decode_frame_index(video.read_frame(index)) for index in order] == order
    assert len(video._cache) <= 6


OPEN_GOP = {"x264-params": "keyint=12:open-gop=1:scenecut=0:bframes=3:b-adapt=0"}
B_FRAMES = {"g": "12", "bf": "2"}
MPEG4_PLACEHOLDER = b"\0\0\1\xb6\x50\xcf"  # An N-VOP, for a time increment of 5 bits.


def encode_clip(name, count=60, codec="libx264", options=OPEN_GOP, timestamps=None, **codec_attributes):
    """Encode a 48x64 texture that moves by one pixel per frame; timestamps are in 1/25 s."""
    texture = cv2.blur(np.random.default_rng(0).integers(0, 256, (48, 64 + count, 3), np.uint8), (3, 3))
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, options)
        for attribute, value in {"height": 48, "width": 64, **codec_attributes}.items():
            setattr(stream.codec_context, attribute, value)
        for index, timestamp in enumerate(timestamps or range(count)):
            frame = av.VideoFrame.from_ndarray(texture[:, index : index + 64].copy(), "rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(name)


def remux_clip(source, name, edit_packets):
    """Copy the packets that `edit_packets` returns for the list of all packets."""
    with av.open(str(source)) as reader, av.open(name, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in edit_packets([packet for packet in reader.demux(video=0) if packet.size]):
            packet.stream = stream
            writer.mux(packet)
    return Path(name)


def decode_sequentially(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def assert_frames_equal(path, expected):
    """Read `path` forward, backward and in random order."""
    video, indices = Video(path), range(len(expected))
    assert len(video) == len(expected)
    for index in [*indices, *reversed(indices), *random.Random(0).sample(indices, len(indices) // 3)]:
        assert np.array_equal(video.read_frame(index), expected[index]), index


def get_first_frame_indices(pairs):
    return [pairs.locate_pair(index)[1] for index in range(len(pairs))]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *((f"a.{suffix}", "libx264", OPEN_GOP) for suffix in ("mp4", "mkv", "ts", "avi")),
        *((f"a.{suffix}", "mpeg2video", B_FRAMES) for suffix in ("mpg", "ts")),
        ("a.avi", "mpeg4", B_FRAMES),
        ("a.mp4", "libx265", {"x265-params": "keyint=12:log-level=none:pools=1"}),
        ("a.webm", "libvpx", {"g": "12"}),
        ("a.webm", "libvpx-vp9", {"g": "12", "cpu-used": "8"}),
        ("a.wmv", "wmv2", {"g": "12"}),
        ("a.ts", "libx264", {"x264-params": "keyint=12:intra-refresh=1"}),
    ],
)
def test_frames_equal_sequential_decode(name, codec, options):
    path = encode_clip(name, codec=codec, options=options)
    assert_frames_equal(path, decode_sequentially(path))
    assert (len(open_data(path)), open_data(path).notes) == (59, ())


@pytest.mark.parametrize(
    ("suffix", "codec", "options"),
    [("ts", "libx264", OPEN_GOP), ("ts", "mpeg2video", B_FRAMES), ("mpg", "mpeg2video", B_FRAMES)],
)
@pytest.mark.parametrize("first_timestamp", [0, 10, 500])
def test_no_pair_spans_joined_recordings(suffix, codec, options, first_timestamp):
    first = encode_clip(f"first.{suffix}", 30, codec, options)
    timestamps = range(first_timestamp, first_timestamp + 26)
    second = encode_clip(f"second.{suffix}", 26, codec, options, timestamps, width=80)
    joined = Path(f"joined.{suffix}")
    joined.write_bytes(first.read_bytes() + second.read_bytes())
    assert_frames_equal(joined, decode_sequentially(first) + decode_sequentially(second))
    pairs = open_data(joined)
    assert get_first_frame_indices(pairs) == [*range(29), *range(30, 55)]
    assert (pairs.checked_indices, len(pairs.notes)) == ([0, 29], 1)
    assert get_first_frame_indices(replace(pairs, numbers=[3, 28, 29])) == [3, 28, 30]


@pytest.mark.parametrize(("codec", "options"), [("libx264", OPEN_GOP), ("mpeg2video", B_FRAMES)])
def test_frames_before_first_keyframe_are_skipped(codec, options):
    whole = encode_clip("whole.ts", 60, codec, options)
    with av.open(str(whole)) as container:
        offset = [packet.pos for packet in container.demux(video=0)][5]
    Path("late.ts").write_bytes(whole.read_bytes()[offset:])
    frames = decode_sequentially(whole)
    assert_frames_equal(Path("late.ts"), frames[12:])
    Path("joined.ts").write_bytes(whole.read_bytes() + Path("late.ts").read_bytes())
    assert_frames_equal(Path("joined.ts"), frames + frames[12:])


def test_repeated_timestamps_keep_all_frames():
    def repeat_timestamps(packets):
        for index, packet in enumerate(packets):
            packet.pts = packet.dts = index // 2 * 80
        return packets

    source = encode_clip("a.mkv", options={"g": "7", "bf": "0"})
    path = remux_clip(source, "repeated.mkv", repeat_timestamps)
    assert_frames_equal(path, decode_sequentially(source))
    assert len(open_data(path)) == 59


@pytest.mark.parametrize("placeholder", [b"\x7f", MPEG4_PLACEHOLDER], ids=["drop-marker", "n-vop"])
@pytest.mark.parametrize("index", [1, 41, 60])
def test_placeholder_packets_are_not_frames(placeholder, index):
    def insert_placeholder(packets):
        packets.insert(index, av.Packet(placeholder))
        for timestamp, packet in enumerate(packets):
            packet.pts, packet.dts, packet.time_base = timestamp, timestamp, Fraction(1, 25)
        return packets

    source = encode_clip("a.avi", 60, "mpeg4", {"flags": "+bitexact", "g": "12"}, codec_tag="XVID")
    path = remux_clip(source, "b.avi", insert_placeholder)
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"XVID"))
    assert len(decode_sequentially(path)) in (60, 61)  # The decoder repeats a skipped last frame.
    assert_frames_equal(path, decode_sequentially(path))
    assert open_data(path).notes == ()


def test_packed_b_frames_are_read_in_display_order():
    start_code, divx_signature = b"\0\0\1\xb6", b"\0\0\1\xb2DivX503b1393p"

    def pack_b_frames(packets):
        contents = [bytes(packet) for packet in packets]
        contents[0] = contents[0].replace(start_code, divx_signature + start_code, 1)
        for index in range(2, len(contents), 2):  # The decoding order is I, P, B, P, B, ...
            contents[index - 1] += contents[index]
            contents[index] = MPEG4_PLACEHOLDER
        for index, content in enumerate(contents):
            packet = av.Packet(content)
            packet.pts, packet.dts, packet.time_base = index, index, Fraction(1, 25)
            packet.is_keyframe = packets[index].is_keyframe
            yield packet

    options = {"flags": "+bitexact", "g": "12", "bf": "1", "sc_threshold": "1000000000"}
    source = encode_clip("a.avi", 61, "mpeg4", options)
    assert_frames_equal(remux_clip(source, "packed.avi", pack_b_frames), decode_sequentially(source))


@pytest.mark.parametrize(("codec", "pixel_format"), [("mpeg4", "yuv420p"), ("mjpeg", "yuvj420p")])
def test_avi_with_timestamp_gaps_is_complete(codec, pixel_format):
    timestamps = [*range(10), *range(13, 20), *range(200, 213)]
    path = encode_clip("a.avi", 30, codec, {}, timestamps, pix_fmt=pixel_format)
    assert_frames_equal(path, decode_sequentially(path))
    assert (len(open_data(path)), open_data(path).notes) == (29, ())
    path.write_bytes(path.read_bytes()[:-3000])
    assert "is cut off" in open_data(path).notes[0]


@pytest.mark.parametrize("edits", [[(17, 20)], [(11, 49)], [(2, 15), (31, 20)]])
def test_edit_list_selects_frames(edits):
    """Each edit is (first frame, frame count)."""
    path = encode_clip("a.mp4")
    frames, content = decode_sequentially(path), bytearray(path.read_bytes())
    offset = content.rindex(b"elst") + 8
    (delay,) = struct.unpack_from(">i", content, offset + 8)
    (movie_scale,) = struct.unpack_from(">I", content, content.rindex(b"mvhd") + 16)
    entries = [struct.pack(">IiI", n * movie_scale // 25, delay + start * 512, 1 << 16) for start, n in edits]
    content[offset : offset + 16] = struct.pack(">I", len(edits)) + b"".join(entries)
    for box in b"moov", b"trak", b"edts", b"elst":
        size_offset = content.rindex(box) - 4
        (size,) = struct.unpack_from(">I", content, size_offset)
        struct.pack_into(">I", content, size_offset, size + 12 * (len(edits) - 1))
    path.write_bytes(content)
    assert_frames_equal(path, [frame for start, count in edits for frame in frames[start : start + count]])
    assert [len(recording) for recording in Video(path).recordings] == [count for _, count in edits]
    assert not Video(path).missing_frame_count


@pytest.mark.parametrize("pixel_aspect_ratio", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("x_sign", "y_sign"), [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_display_matrix_is_applied_after_aspect_ratio(x_sign, y_sign, transposed, pixel_aspect_ratio):
    path = encode_clip("a.mp4", 2, sample_aspect_ratio=Fraction(pixel_aspect_ratio))
    stored, content = Video(path).read_frame(1), bytearray(path.read_bytes())
    a, b, c, d = (0, y_sign, x_sign, 0) if transposed else (x_sign, 0, 0, y_sign)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(content)
    y, x = np.mgrid[:48, : 64 * pixel_aspect_ratio]
    columns, rows = a * x + c * y, b * x + d * y
    actual = Video(path).read_frame(1)
    assert actual.size == stored.size
    assert np.array_equal(actual[rows - rows.min(), columns - columns.min()], stored)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
@pytest.mark.parametrize(("ratio", "width"), [(Fraction(3, 2), 96), (Fraction(3, 4), 48)])
def test_pixels_are_made_square(suffix, ratio, width):
    path = encode_clip(f"a.{suffix}", 3, sample_aspect_ratio=ratio)
    expected = cv2.resize(decode_sequentially(path)[1], (width, 48))
    assert np.abs(Video(path).read_frame(1).astype(int) - expected).mean() < 2


def test_container_aspect_ratio_overrides_codec():
    path = encode_clip("a.mp4", 3, sample_aspect_ratio=Fraction(2))
    content = bytearray(path.read_bytes())
    struct.pack_into(">II", content, content.rindex(b"pasp") + 4, 3, 2)
    path.write_bytes(content)
    assert Video(path).read_frame(0).shape == (48, 96, 3)


def test_opening_decodes_only_first_packets(monkeypatch):
    decode_packet, decoded = video_index.decode_packet, []

    def record_packet(stream, packet, packet_index, **options):
        decoded.append(packet_index)
        return decode_packet(stream, packet, packet_index, **options)

    monkeypatch.setattr(video_index, "decode_packet", record_packet)
    assert len(Video(encode_clip("a.mp4", 200))) == 200
    assert max(decoded) < 25


def test_intact_files_of_other_types_are_identified():
    Path("paper.pdf").write_bytes(b"%PDF-1.7\n")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(encode_clip("a.ts", 30))
    with tarfile.open("a.tar", "w") as archive:
        archive.add("a.ts")
    encode_clip("a.flv", 3)
    with av.open("audio.mp4", "w") as container:
        stream = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())
    unknown = encode_clip("unknown.avi", 3, "mpeg4", {})
    unknown.write_bytes(unknown.read_bytes().replace(b"FMP4", b"QQQQ").replace(b"\0\0\1", b"\1\1\1"))
    messages = {
        "paper.pdf": "PDF document",
        "a.zip": "zip archive. Extract",
        "a.tar": "tar archive. Extract",
        "a.flv": "FLV video.*ffmpeg",
        "audio.mp4": "only audio",
        "unknown.avi": "codec",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message) as error:
            Video(Path(name))
        assert not any(word in str(error.value) for word in ("damaged", "cut off"))


def test_damaged_videos_and_playlists_are_named():
    whole = write_indexed_video("whole.mp4").read_bytes()
    for content in whole[:-2000], b"", b"ffconcat version 1.0\nfile whole.mp4\n":
        Path("bad.mp4").write_bytes(content)
        with pytest.raises(InputError, match=r"bad\.mp4 is not a video"):
            open_data("bad.mp4")
    Path("cut.mp4").write_bytes(
        write_indexed_video("streamed.mp4", movflags="faststart").read_bytes()[:-1000]
    )
    assert "cut.mp4 is cut off" in open_data("cut.mp4").notes[0]


def test_training_never_sees_a_evaluated_frame(tmp_path):
    pairs = open_data(write_indexed_video("a.mp4", 21))
    training, evaluated = splits.split_dataset(pairs, None, 3)
    assert (list(evaluated.numbers), list(training.numbers)) == ([0, 3, 6, 9], list(range(11, 20)))
    Path("copy.mp4").write_bytes(Path("a.mp4").read_bytes())
    # Pairs 11 to 19 of both files remain.
    assert len(splits.exclude_overlap(open_data(tmp_path), evaluated)) == 18


def test_flow_of_a_video_or_directory(run_cli, tmp_path):
    write_indexed_video("in.mp4", 12)
    assert run_cli("flow", "in.mp4", "--out", "out.mp4", "--resize", "33x65")[0] == 0
    assert (len(Video(Path("out.mp4"))), Video(Path("out.mp4")).read_frame(0).shape) == (11, (34, 66, 3))
    clip = write_frame_directory(tmp_path / "clip", ["1.png", "2.png", "3.png"])
    assert sorted(file.name for file in flowsiege.flow(clip, out="color").iterdir()) == ["1.png", "2.png"]
    flowsiege.flow(clip, out="fields", format="flo")
    assert flowsiege.read_flow("fields/2.flo").equal(flowsiege.flow(clip / "2.png", clip / "3.png"))
    for source, out in (clip, clip), ("in.mp4", "in.mp4"):
        with pytest.raises(InputError, match="would be lost"):
            flowsiege.flow(source, out=out)


@pytest.mark.parametrize("out", ["out.mp4", "flows"])
def test_interrupted_flow_resumes_and_a_second_one_is_rejected(out, interrupt_run, monkeypatch):
    write_frame_directory(Path("frames"), [f"{n}.png" for n in range(6)])
    monkeypatch.setattr(sequences, "SEGMENT_PAIRS", 2)
    estimate, estimated = sequences.compute_checked_flow, []

    def record_pair(model, pair):
        estimated.append(pair.ids[0])
        with (
            pytest.raises(InputError, match="Another run"),
            lock_directory(next(Path().rglob("*.unfinished"))),
        ):
            pass
        return estimate(model, pair)

    monkeypatch.setattr(sequences, "compute_checked_flow", record_pair)
    interrupt_run(lambda: flowsiege.flow("frames", out=out, scale=5), 2)
    flowsiege.flow("frames", out=out, scale=5)
    assert len(estimated) == len(set(estimated)) == len(open_data(out)) + 1 == 5
    assert not list(Path().rglob("*.unfinished"))


def test_files_that_were_deleted_since_an_interruption_are_written_again(interrupt_run):
    write_frame_directory(Path("frames"), [f"{n}.png" for n in range(4)])
    interrupt_run(lambda: flowsiege.flow("frames", out="flows", format="flo"), 2)
    min(Path("flows").glob("*.flo")).unlink()
    assert len(list(flowsiege.flow("frames", out="flows", format="flo").iterdir())) == 3


def test_another_flow_command_does_not_resume_an_interrupted_one(interrupt_run):
    write_frame_directory(Path("frames"), [f"{n}.png" for n in range(4)])
    interrupt_run(lambda: flowsiege.flow("frames", out="flows", format="flo", resize="32x32"), 2)
    flowsiege.flow("frames", out="flows", format="flo")
    assert [flowsiege.read_flow(file).shape for file in Path("flows").iterdir()] == [(2, 64, 96)] * 3
