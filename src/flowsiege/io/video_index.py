"""The index of a video: which packets give a frame, where decoding can start, and where recordings join.

Timestamps may repeat, restart or be guessed by the demuxer, so they do not identify frames. Frames are
counted instead. The file is demuxed once, and only the packets whose outcome is uncertain are decoded.
"""

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntFlag
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flowsiege.io.file_types import is_truncated
from flowsiege.io.images import check_pixels
from flowsiege.io.orientation import convert_display_matrix
from flowsiege.io.video_packets import (
    decode_packet,
    demux_packets,
    drain_decoder,
    hash_packet,
    open_container,
    select_stream,
)

if TYPE_CHECKING:
    import av

MAX_REORDERED_FRAMES = 16
MAX_PLACEHOLDER_BYTES = 19  # An MPEG-4 N-VOP has 6 to 8 bytes, plus padding.
MPEG4_FRAME_START_CODE = b"\x00\x00\x01\xb6"
# The end of a recording's probed packets; if any gives no frame, the count cannot be extrapolated.
STEADY_STATE_PACKETS = 4
# A forward step in time that exceeds both separates two recordings.
MIN_GAP_SECONDS = 1
MIN_GAP_FRAMES = 10
STREAMING_FORMATS = ("mpeg", "mpegts")  # No index, and files can be concatenated; seeks are by byte offset.
FORMATS_WITHOUT_PTS = ("avi", "asf")


class PacketFlag(IntFlag):
    """The properties of a packet that are known without decoding it."""

    KEYFRAME = 1
    DISCARDED = 2  # Outside the edit list: decoded as a reference, but not displayed.
    CORRUPT = 4  # Incomplete, or next to a jump in a transport stream's continuity counter.
    HIDDEN = 8  # A VP8 alternate reference frame.
    UNCERTAIN = 16  # Possibly a placeholder for a skipped frame.


@dataclass(frozen=True)
class PacketTable:
    """One value per packet. Timestamps are in the stream's time base, and NaN where unknown."""

    keys: np.ndarray
    flags: np.ndarray
    pts: np.ndarray
    dts: np.ndarray
    byte_offsets: np.ndarray

    def has_flag(self, flag: PacketFlag) -> np.ndarray:
        """Return whether each packet has any bit of `flag`."""
        return (self.flags & flag.value) != 0


@dataclass(frozen=True)
class VideoIndex:
    """What is needed to find any frame of a video.

    Attributes:
        packet_keys: `hash_packet` of each packet.
        is_decoded: Per packet; false before a recording's first keyframe and for a truncated last packet.
        gives_frame: Per packet; whether it adds a frame to the video.
        supports_frame_threads: False if the decoder may reject or skip a packet.
        restarts: The indices of the packets before which the decoder is reset.
        keyframes: The packet indices of the keyframes that give a frame.
        frames_before: Per keyframe; the number of frames from earlier packets.
        is_closed: Per keyframe; true if no later packet is displayed before it.
        seek_offsets: Per keyframe; a byte offset if `seeks_by_bytes`, otherwise a timestamp.
        seeks_by_bytes: The unit of `seek_offsets`.
        recording_starts: The index of each recording's first frame.
        frame_count: The number of frames.
        missing_frame_count: The number of frames that a truncated file has lost.
        orientation: The EXIF orientation that equals the display matrix.
        rate: Frames per second.
    """

    packet_keys: np.ndarray
    is_decoded: np.ndarray
    gives_frame: np.ndarray
    supports_frame_threads: bool
    restarts: frozenset[int]
    keyframes: np.ndarray
    frames_before: np.ndarray
    is_closed: np.ndarray
    seek_offsets: np.ndarray
    seeks_by_bytes: bool
    recording_starts: list[int]
    frame_count: int
    missing_frame_count: int
    orientation: int
    rate: Fraction


def build_index(path: Path) -> VideoIndex | None:
    """Index the video at `path`; return None if it has no packets. Raises InputError or FFmpegError."""
    with open_container(path) as container:
        stream = select_stream(container, path)
        codec, format_name = stream.codec_context, container.format.name
        if codec.width:  # 0 if the first keyframe is beyond the range that FFmpeg probes.
            check_pixels(codec.height, codec.width, path)
        rate = Fraction(str(stream.average_rate or 25))
        time_base, declared_frame_count = float(stream.time_base or 0), stream.frames
        has_b_frames = codec.has_b_frames
        table = _scan_packets(demux_packets(container, stream), codec.name)
    packet_count = len(table.keys)
    if not packet_count:
        return None

    is_keyframe, is_discarded = table.has_flag(PacketFlag.KEYFRAME), table.has_flag(PacketFlag.DISCARDED)
    if not is_keyframe.any():
        is_keyframe[0] = True
    restarts = _find_restarts(table, time_base, format_name)
    is_decoded = np.zeros(packet_count, bool)
    for start, stop in zip([0, *restarts], [*restarts, packet_count], strict=True):
        is_decoded[start:stop] = np.logical_or.accumulate(is_keyframe[start:stop])
    is_decoded[-1] &= not table.has_flag(PacketFlag.CORRUPT)[-1]
    gives_frame, orientation = _find_displayed_packets(path, table, is_keyframe, is_decoded, restarts)

    frames_before = np.cumsum(gives_frame) - gives_frame
    frame_count = int(gives_frame.sum())
    edit_starts = np.flatnonzero(is_keyframe[1:] & is_discarded[:-1]) + 1
    recording_starts = {0, *frames_before[restarts].tolist(), *frames_before[edit_starts].tolist()}
    if format_name in FORMATS_WITHOUT_PTS:
        is_closed = np.full(packet_count, not has_b_frames)
    else:
        is_closed = np.append(np.diff(table.pts) > 0, True)
    seeks_by_bytes = format_name in STREAMING_FORMATS
    seek_offsets = np.maximum.accumulate(table.byte_offsets) if seeks_by_bytes else table.pts
    keyframes = np.flatnonzero(is_keyframe & gives_frame)
    complete_packet_count = int((~table.has_flag(PacketFlag.CORRUPT)).sum())
    is_irregular = (is_decoded & ~is_discarded & ~gives_frame) | table.has_flag(PacketFlag.UNCERTAIN)
    return VideoIndex(
        packet_keys=table.keys,
        is_decoded=is_decoded,
        gives_frame=gives_frame,
        supports_frame_threads=not is_irregular.any(),
        restarts=frozenset(restarts),
        keyframes=keyframes,
        frames_before=frames_before[keyframes],
        is_closed=is_closed[keyframes],
        seek_offsets=np.nan_to_num(seek_offsets[keyframes]).astype(np.int64),
        seeks_by_bytes=seeks_by_bytes,
        recording_starts=sorted(recording_starts - {frame_count}),
        frame_count=frame_count,
        # The declared count includes skipped frames and those outside the edit list, so it proves no loss.
        missing_frame_count=max(0, declared_frame_count - complete_packet_count) if is_truncated(path) else 0,
        orientation=orientation,
        rate=rate,
    )


def _scan_packets(packets: "Iterator[av.Packet]", codec_name: str) -> PacketTable:
    keys, flags, pts, dts, byte_offsets = array("q"), array("B"), array("d"), array("d"), array("q")
    has_packed_frame = False
    for packet in packets:
        is_uncertain = packet.size <= MAX_PLACEHOLDER_BYTES and codec_name in ("mpeg4", "vc1", "wmv2", "wmv3")
        if codec_name == "mpeg4":
            # DivX and Xvid pack a B-frame into the packet before it; a later placeholder releases that frame.
            start_code_count = bytes(packet).count(MPEG4_FRAME_START_CODE)
            if start_code_count > 1:
                has_packed_frame = True
            elif is_uncertain and has_packed_frame and start_code_count:
                is_uncertain = has_packed_frame = False
        is_hidden = codec_name == "vp8" and not memoryview(packet)[0] & 0x10  # The show_frame bit.
        keys.append(hash_packet(packet))
        flags.append(
            packet.is_keyframe * PacketFlag.KEYFRAME
            + packet.is_discard * PacketFlag.DISCARDED
            + packet.is_corrupt * PacketFlag.CORRUPT
            + is_hidden * PacketFlag.HIDDEN
            + is_uncertain * PacketFlag.UNCERTAIN
        )
        pts.append(np.nan if packet.pts is None else packet.pts)
        dts.append(np.nan if packet.dts is None else packet.dts)
        byte_offsets.append(packet.pos or 0)
    return PacketTable(*map(np.asarray, (keys, flags, pts, dts, byte_offsets)))


def _find_restarts(table: PacketTable, time_base: float, format_name: str) -> list[int]:
    """Return the indices of the packets that follow a timestamp discontinuity."""
    if format_name == "avi":  # A gap in an AVI file stands for skipped frames.
        return []
    # Matroska stores no dts, and the one that FFmpeg derives lags behind a jump.
    timestamps = table.pts if format_name.startswith("matroska") else table.dts
    indices = np.flatnonzero(~np.isnan(timestamps) & ~table.has_flag(PacketFlag.DISCARDED))
    steps, indices = np.diff(timestamps[indices]) * time_base, indices[1:]
    if not (steps > 0).any():
        return []
    interval = float(np.median(steps[steps > 0]))
    is_keyframe = table.has_flag(PacketFlag.KEYFRAME)[indices]
    is_gap = steps > max(MIN_GAP_SECONDS, MIN_GAP_FRAMES * interval)
    is_restart = is_keyframe & (is_gap | (steps < -interval / 2))
    if format_name in STREAMING_FORMATS:
        # The demuxer flags one of the last packets before a jump in the continuity counter.
        is_corrupt = table.has_flag(PacketFlag.CORRUPT)
        follows_jump = is_corrupt[indices - 1] | is_corrupt[np.maximum(indices - 2, 0)]
        is_restart |= follows_jump & (is_gap | (is_keyframe & (np.abs(steps - interval) > interval / 2)))
        is_restart |= steps < -2.5 * interval
    return indices[is_restart].tolist()


def _find_displayed_packets(
    path: Path, table: PacketTable, is_keyframe: np.ndarray, is_decoded: np.ndarray, restarts: list[int]
) -> tuple[np.ndarray, int]:
    """Return whether each packet gives a frame, and the video's orientation."""
    is_expected = is_decoded & ~table.has_flag(PacketFlag.DISCARDED | PacketFlag.HIDDEN)
    is_uncertain = is_expected & table.has_flag(PacketFlag.UNCERTAIN | PacketFlag.CORRUPT)
    is_steady = np.zeros_like(is_expected)
    is_probed = is_uncertain.copy()
    for start, stop in zip([0, *restarts], [*restarts, len(is_expected)], strict=True):
        # The first frames of a recording may refer to frames that the file does not contain.
        head = start + np.flatnonzero(is_expected[start:stop])[: MAX_REORDERED_FRAMES + STEADY_STATE_PACKETS]
        is_probed[head] = True
        is_steady[head[MAX_REORDERED_FRAMES:]] = True

    keyframes = np.flatnonzero(is_keyframe)
    is_fed = np.zeros_like(is_expected)
    for index in np.flatnonzero(is_probed):
        # In an open GOP, a frame just after a keyframe refers to the GOP before it.
        keyframe_count = int(np.searchsorted(keyframes, index - MAX_REORDERED_FRAMES, "right"))
        is_fed[keyframes[max(0, keyframe_count - 1)] : index + 2] = True
    gives_frame, orientation = _probe_packets(path, is_fed & is_decoded, set(restarts))
    if (is_steady & ~is_uncertain & ~gives_frame).any():
        # Each field has its own packet, or intra refresh delays the first frame.
        gives_frame, orientation = _probe_packets(path, is_decoded, set(restarts))
        return gives_frame & is_expected, orientation
    return np.where(is_probed, gives_frame, is_expected), orientation


def _probe_packets(path: Path, is_fed: np.ndarray, restarts: set[int]) -> tuple[np.ndarray, int]:
    """Decode the packets where `is_fed` is true; return which gave a frame, and the first orientation."""
    gives_frame, orientation = np.zeros_like(is_fed), 0
    for frame in _decode_selected(path, is_fed, restarts):
        if frame.pts is not None:
            gives_frame[frame.pts] = True
        orientation = orientation or _read_orientation(frame)
    return gives_frame, orientation


def _decode_selected(path: Path, is_fed: np.ndarray, restarts: set[int]) -> "Iterator[av.VideoFrame]":
    is_fed = np.append(np.trim_zeros(is_fed, "b"), False)
    with open_container(path) as container:
        stream = select_stream(container, path)
        for index, packet in zip(range(len(is_fed) - 1), demux_packets(container, stream), strict=False):
            if is_fed[index]:
                yield from decode_packet(stream, packet, index, may_fail=True)
                if not is_fed[index + 1] or index + 1 in restarts:
                    yield from drain_decoder(stream)


def _read_orientation(frame: "av.VideoFrame") -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return 1 if matrix is None else convert_display_matrix(struct.unpack("=9i", bytes(matrix)))
