"""Opening a video container, and decoding its packets. A packet's index is its position in demuxing order."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from flowsiege.errors import InputError
from flowsiege.io.file_types import identify_file, is_truncated

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

# Playlists and scripts are also detected as videos, and could name other files or hosts.
DEMUXERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf", "protocol_whitelist": "file"}
CONVERSION_HINT = "Convert it: ffmpeg -i INPUT -crf 12 OUTPUT.mp4"
DATA_HINT = "Pass a video, a directory of frames or a dataset's root."
HASHED_PACKET_BYTES = 256


def open_container(path: Path) -> "InputContainer":
    """Open `path` with one of the allowed demuxers."""
    import av

    return av.open(f"file:{path}", container_options=DEMUXERS)


def select_stream(container: "InputContainer", path: Path) -> "av.VideoStream":
    """Return the first video stream of `container` that is not cover art. `path` is for messages."""
    from av.stream import Disposition

    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams and container.streams.audio:
        raise InputError(f"{path} is not a video: it contains only audio. {DATA_HINT}")
    if not streams:
        raise build_open_error(path)
    if streams[0].codec_context is None:
        raise InputError(
            f"{path} uses a video codec that PyAV does not support. Export it as H.264 in an MP4 file."
        )
    return streams[0]


def build_open_error(path: Path) -> InputError:
    """Return the error for a `path` that cannot be opened as a video; it names the file's actual type."""
    file_type = identify_file(path)
    if file_type is None:
        return InputError(
            f"{path} is not a video in a supported container (MP4, MOV, MKV, AVI, WebM, MPEG, TS, WMV). "
            f"{DATA_HINT}"
        )
    description = file_type.description
    if file_type.category == "unsupported-video":
        return InputError(f"{path} is {description}, which is not a supported format. {CONVERSION_HINT}")
    if file_type.category == "video":
        problem = "is cut off" if is_truncated(path) else "has no readable video stream"
        return InputError(
            f"{path} is not a video that can be read: it is {description} that {problem}. Replace the file."
        )
    hint = "Extract it, and pass the extracted directory." if file_type.category == "archive" else DATA_HINT
    return InputError(f"{path} is not a video: it is {description}. {hint}")


def demux_packets(container: "InputContainer", stream: "av.VideoStream") -> "Iterator[av.Packet]":
    """Yield the non-empty packets of `stream` in `container`; an empty one would end the decoder's input."""
    return (packet for packet in container.demux(stream) if packet.size)


def hash_packet(packet: "av.Packet") -> int:
    """Return a signed 64-bit key by which `packet` is recognized after a seek."""
    checksum = zlib.crc32(memoryview(packet)[:HASHED_PACKET_BYTES])
    return hash((packet.pos or 0, packet.size, checksum, packet.is_discard))


def decode_packet(
    stream: "av.VideoStream", packet: "av.Packet", packet_index: int, *, may_fail: bool
) -> "list[av.VideoFrame]":
    """Return the frames that the decoder releases; each frame's `pts` is the index of its source packet.

    Args:
        stream: Owns the decoder.
        packet: The next packet.
        packet_index: Its index in demuxing order.
        may_fail: Whether a packet that the decoder rejects gives no frames instead of an FFmpegError.
    """
    import av

    packet.pts = packet.dts = packet_index
    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError:
        if may_fail:
            return []
        raise


def drain_decoder(stream: "av.VideoStream") -> "list[av.VideoFrame]":
    """Return the frames that the decoder of `stream` still holds, and reset it for the next keyframe."""
    frames = stream.codec_context.decode(None)
    stream.codec_context.flush_buffers()
    return frames
