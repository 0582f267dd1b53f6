"""The pairs of consecutive frames in one or several videos."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import Self

from flowsiege.datasets.layouts.listing import list_files
from flowsiege.datasets.pairs import Pairs, create_batch
from flowsiege.errors import InputError
from flowsiege.io.hashing import hash_file
from flowsiege.io.images import to_tensor
from flowsiege.io.videos import VIDEO_SUFFIXES, Video
from flowsiege.structures.batch import Batch

MAX_OPEN_VIDEOS = 4


@dataclass(frozen=True)
class VideoPairs(Pairs):
    """Pairs are numbered consecutively over all recordings; no pair spans two recordings.

    Attributes:
        videos: The files.
        recordings: The video and first frame index of each continuous recording.
        starts: The number of each recording's first pair.
        numbers: The numbers of the selected pairs, sorted.
    """

    videos: list[Video]
    recordings: list[tuple[Video, int]]
    starts: list[int]
    numbers: Sequence[int]
    _open_videos: list[Video] = field(default_factory=list, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.numbers)

    def locate_pair(self, index: int) -> tuple[Video, int]:
        """Return the video of pair `index`, and the index of its first frame."""
        number = self.numbers[index]
        recording_index = bisect_right(self.starts, number) - 1
        video, first_frame = self.recordings[recording_index]
        return video, first_frame + number - self.starts[recording_index]

    def read(self, index: int) -> Batch:
        video, frame = self.locate_pair(index)
        if video not in self._open_videos:
            self._open_videos.append(video)
            if len(self._open_videos) > MAX_OPEN_VIDEOS:
                self._open_videos.pop(0).release_decoder()
        first, second = (to_tensor(video.read_frame(n)) for n in (frame, frame + 1))
        if first.shape != second.shape:
            raise InputError(f"{video.path} changes its size at frame {frame + 1}. Encode it again.")
        return create_batch(f"{video.path.name}/{frame:06d}", first, second)

    def select_pairs(self, chosen: slice) -> Self:
        return replace(self, numbers=self.numbers[chosen])

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for video, locations in groupby(map(self.locate_pair, range(len(self))), itemgetter(0)):
            frame_indices = [frame_index for _, frame_index in locations]
            digest.update(ascii((video.path.name, hash_file(video.path), frame_indices)).encode())
        return digest.hexdigest()

    @property
    def checked_indices(self) -> list[int]:
        """One pair of each recording, whose frames all have one size."""
        first_indices = {bisect_right(self.numbers, start - 1) for start in self.starts}
        return sorted(index for index in first_indices if index < len(self))


def create_video_pairs(videos: list[Video]) -> VideoPairs:
    """Return all pairs of `videos`, with a note on each truncated or concatenated file."""
    recordings = [(video, frames) for video in videos for frames in video.recordings]
    starts = [0, *accumulate(len(frames) - 1 for _, frames in recordings)]
    first_frames = [(video, frames.start) for video, frames in recordings]
    notes = []
    for video in videos:
        if count := video.missing_frame_count:
            notes.append(f"{video.path.name} is cut off: its last {count} frame(s) are missing.")
        if len(video.recordings) > 1:
            notes.append(
                f"{video.path.name} joins {len(video.recordings)} recordings or edits, the second from "
                f"frame {video.recordings[1].start}; no pair spans two of them."
            )
    return VideoPairs("video", videos, first_frames, starts[:-1], range(starts[-1]), notes=tuple(notes))


def open_video_directory(directory: Path) -> VideoPairs | None:
    """Return the pairs of the videos in `directory`, or None if it has none."""
    files = [path for path in list_files(directory) if path.suffix.lower() in VIDEO_SUFFIXES]
    return create_video_pairs([Video(file) for file in files]) if files else None
