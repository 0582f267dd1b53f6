"""Streamed video reading and writing. Frame `i` is the `i`-th displayed frame, in any read order."""

import threading
from collections.abc import Generator, Iterable, Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from flowsiege._utils.files import replace_atomically
from flowsiege.errors import InputError
from flowsiege.io.file_types import identify_file
from flowsiege.io.images import check_pixels
from flowsiege.io.orientation import apply_orientation
from flowsiege.io.video_index import build_index
from flowsiege.io.video_packets import (
    build_open_error,
    decode_packet,
    demux_packets,
    drain_decoder,
    hash_packet,
    open_container,
    select_stream,
)

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

    # A frame and the width of its pixels divided by their height.
    DecodedFrame = tuple[av.VideoFrame, float]

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".avi", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".wmv")
WRITTEN_SUFFIXES = VIDEO_SUFFIXES[:5]
MAX_CACHED_FRAMES = 6  # Readers on several threads request frames slightly out of order.
MIN_SEEK_FRAMES = 48  # A seek must skip more frames than this to be faster than decoding them.
SEEK_BACKOFFS = (0, 1, 4, 16)  # In keyframes; some demuxers seek past the requested position.


class Video:
    """A sequence of (H,W,3) 8-bit RGB frames, upright and with square pixels. Sequential reads are fastest.

    Attributes:
        path: The file.
        rate: Frames per second.
        missing_frame_count: The number of frames that a truncated file has lost.
        recordings: The frame indices of each continuous recording in the file.
    """

    def __init__(self, path: Path):
        import av

        file_type = identify_file(path)
        if file_type and file_type.category == "archive":  # FFmpeg would demux a transport stream inside it.
            raise build_open_error(path)
        try:
            index = build_index(path)
        except av.FFmpegError as error:
            raise build_open_error(path) from error
        if index is None:
            raise build_open_error(path)
        if not index.frame_count:
            raise InputError(
                f"{path} has no decodable frame: it lacks a keyframe, or PyAV does not support its codec. "
                "Export it again as H.264 in an MP4 file."
            )
        self.path = path
        self.rate = index.rate
        self.missing_frame_count = index.missing_frame_count
        starts = index.recording_starts
        self.recordings = list(map(range, starts, [*starts[1:], index.frame_count]))
        self._index = index
        self._lock = threading.RLock()
        self._next_index = 0
        self._decoder: Generator[tuple[int, DecodedFrame]] | None = None
        self._cache: dict[int, DecodedFrame] = {}

    def __len__(self) -> int:
        return self._index.frame_count

    def read_frame(self, index: int) -> np.ndarray:
        """Return frame `index`, 0 <= index < len(self), as (H,W,3) 8-bit RGB."""
        import av

        if not 0 <= index < len(self):
            raise IndexError(f"index must be in [0, {len(self)}), got {index}.")
        with self._lock:
            try:
                if index not in self._cache:
                    self._advance_to(index)
            except (av.FFmpegError, StopIteration) as error:
                self.release_decoder()
                raise InputError(
                    f"{self.path} cannot be decoded at frame {index}. "
                    "Encode it again, or stop before that frame with --limit."
                ) from error
            frame, pixel_aspect_ratio = self._cache[index]
            width = round(frame.width * pixel_aspect_ratio)
            check_pixels(frame.height, width, self.path)
            image: np.ndarray = frame.to_ndarray(format="rgb24")
        if width != frame.width:
            interpolation = cv2.INTER_CUBIC if width > frame.width else cv2.INTER_AREA
            image = cv2.resize(image, (width, frame.height), interpolation=interpolation)
        return apply_orientation(image, self._index.orientation)

    def release_decoder(self) -> None:
        """Close the file and drop the cached frames; the next read opens it again."""
        with self._lock:
            self._decoder = None
            self._cache = {}

    def _advance_to(self, index: int) -> None:
        # `keyframe` indexes the per-keyframe arrays; -1 is the start of the file.
        frames_before = self._index.frames_before
        keyframe = int(np.searchsorted(frames_before, index, "right")) - 1
        is_far = keyframe >= 0 and frames_before[keyframe] > self._next_index + MIN_SEEK_FRAMES
        if self._decoder is None or index < self._next_index or is_far:
            self._decoder = self._decode_from(keyframe)
        while index not in self._cache:
            decoded_index, decoded = next(self._decoder)
            if decoded_index > index:  # In an open GOP, the frame is displayed before this keyframe.
                keyframe -= 1
                self._decoder = self._decode_from(keyframe)
                continue
            self._cache[decoded_index] = decoded
            self._next_index = decoded_index + 1
            if len(self._cache) > MAX_CACHED_FRAMES:
                del self._cache[next(iter(self._cache))]

    def _decode_from(self, keyframe: int) -> "Generator[tuple[int, DecodedFrame]]":
        """Yield (frame index, frame) from `keyframe` on; stop early if the decoder contradicts the index.

        A keyframe's index is the number of frames from earlier packets, plus the number from later packets
        that are displayed before it. In an open GOP the latter need the previous GOP to be decoded.
        """
        index = self._index
        frame_index = None if keyframe > 0 else 0
        first_keyframe = keyframe - 1 if keyframe > 0 and not index.is_closed[keyframe] else keyframe
        next_keyframe = max(keyframe, 0)
        leading_frame_count = 0
        previous_packet = None
        for decoded in self._decode_packets(first_keyframe):
            packet_index = decoded[0].pts
            if packet_index is None or packet_index == previous_packet or not index.gives_frame[packet_index]:
                continue
            previous_packet = packet_index
            if next_keyframe < len(index.keyframes) and packet_index == index.keyframes[next_keyframe]:
                expected_index = int(index.frames_before[next_keyframe]) + leading_frame_count
                if frame_index not in (None, expected_index):
                    return
                frame_index = expected_index
                next_keyframe += 1
                leading_frame_count = 0
            elif next_keyframe < len(index.keyframes) and packet_index > index.keyframes[next_keyframe]:
                leading_frame_count += 1
            if frame_index is not None:
                yield frame_index, decoded
                frame_index += 1

    def _decode_packets(self, keyframe: int) -> "Iterator[DecodedFrame]":
        """Yield the decoder's output from `keyframe` on, or from the start if `keyframe` <= 0."""
        index = self._index
        with open_container(self.path) as container:
            stream = select_stream(container, self.path)
            codec = stream.codec_context
            # Frame threads delay errors, which could then not be attributed to a placeholder packet.
            codec.thread_type = "AUTO" if index.supports_frame_threads else "SLICE"
            # The container's ratio overrides the bitstream's, which may differ between joined recordings.
            initial_ratio = stream.sample_aspect_ratio
            follows_codec = bool(index.restarts) and initial_ratio == codec.sample_aspect_ratio

            def attach_ratio(frames: "list[av.VideoFrame]") -> "list[DecodedFrame]":
                ratio = codec.sample_aspect_ratio if follows_codec else initial_ratio
                return [(frame, float(ratio or 1)) for frame in frames]

            packets: Iterator[tuple[int, av.Packet]] = enumerate(demux_packets(container, stream))
            if keyframe > 0:
                # Only the first packet may hold the parameter sets, or the encoder's name, which selects
                # the decoder's IDCT and workarounds.
                decode_packet(stream, next(packets)[1], 0, may_fail=True)
                drain_decoder(stream)
                packets = self._seek_keyframe(container, keyframe)
            for packet_index, packet in packets:
                if packet_index >= len(index.is_decoded):  # The file has grown since it was indexed.
                    break
                if packet_index in index.restarts and codec.is_open:
                    yield from attach_ratio(drain_decoder(stream))
                if index.is_decoded[packet_index]:
                    may_fail = not index.gives_frame[packet_index]
                    yield from attach_ratio(decode_packet(stream, packet, packet_index, may_fail=may_fail))
            yield from attach_ratio(drain_decoder(stream))

    def _seek_keyframe(self, container: "InputContainer", keyframe: int) -> "Iterator[tuple[int, av.Packet]]":
        """Yield (packet index, packet) from `keyframe` on."""
        import av

        index, stream = self._index, select_stream(container, self.path)
        target = int(index.keyframes[keyframe])
        for backoff in SEEK_BACKOFFS:
            offset = int(index.seek_offsets[max(0, keyframe - backoff)])
            try:
                container.seek(offset, stream=stream, unsupported_byte_offset=index.seeks_by_bytes)
            except av.FFmpegError:
                break
            packets = demux_packets(container, stream)
            for packet in packets:
                matches = np.flatnonzero(index.packet_keys == hash_packet(packet))
                if len(matches) == 1 and matches[0] <= target:
                    start = int(matches[0])
                    yield from islice(enumerate(chain([packet], packets), start), target - start, None)
                    return
                if len(matches) and matches[0] > target:
                    break
        with open_container(self.path) as reopened:
            packets = demux_packets(reopened, select_stream(reopened, self.path))
            yield from islice(enumerate(packets), target, None)


def write_video(path: Path, images: Iterable[np.ndarray], rate: Fraction | int) -> None:
    """Write an H.264 video, which browsers play.

    Args:
        path: Its suffix selects the container.
        images: (H,W,3) 8-bit RGB; the first determines the size.
        rate: Frames per second.
    """
    import av

    with replace_atomically(path) as partial, av.open(f"file:{partial}", "w") as container:
        stream = container.add_stream(
            "libx264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast"}
        )
        for index, image in enumerate(images):
            padded = np.pad(image, ((0, image.shape[0] % 2), (0, image.shape[1] % 2), (0, 0)), "edge")
            if not index:
                stream.codec_context.height, stream.codec_context.width = padded.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(padded, "rgb24")))
        container.mux(stream.encode())
