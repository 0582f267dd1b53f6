"""File type identification by signature, for error messages about files that a reader rejects."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from flowsiege._utils.files import read_bytes

Category = Literal[
    "archive", "document", "data", "audio", "image", "unsupported-image", "video", "unsupported-video"
]
HEADER_BYTES = 1024


@dataclass(frozen=True)
class FileType:
    """`description` is a noun phrase with its article, such as "a zip archive"."""

    description: str
    category: Category


# The first pattern that matches at offset 0 applies.
SIGNATURES: tuple[tuple[bytes, str, Category], ...] = (
    (rb".{257}ustar", "a tar archive", "archive"),
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "a zip archive", "archive"),
    (rb"\x1f\x8b\x08", "a gzip archive", "archive"),
    (rb"BZh[1-9]", "a bzip2 archive", "archive"),
    (rb"\xfd7zXZ", "an xz archive", "archive"),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard archive", "archive"),
    (rb"7z\xbc\xaf", "a 7z archive", "archive"),
    (rb"Rar!", "a RAR archive", "archive"),
    (rb"%PDF", "a PDF document", "document"),
    (rb"\x93NUMPY", "a NumPy array", "data"),
    (rb"\x89HDF", "an HDF5 file", "data"),
    (rb"PIEH", "a .flo flow field", "data"),
    (rb"#ROSBAG|\x89MCAP", "a ROS recording", "data"),
    (rb"RIFF....WAVE|fLaC|ID3|....ftypM4A |\xff[\xf1\xf3\xf9\xfb]", "an audio file", "audio"),
    (rb"OggS.{24}(\x01vorbis|OpusHead|\x7fFLAC)", "an audio file", "audio"),
    (rb"\x89PNG", "a PNG image", "image"),
    (rb"\xff\xd8.*?\xff[\xc1-\xc3]\x00[\x0b\x11][\x0c\x10]", "a 12- or 16-bit JPEG", "unsupported-image"),
    (rb"\xff\xd8\xff", "a JPEG image", "image"),
    (rb"II[*+]\x00|MM\x00[*+]", "a TIFF image", "image"),
    (rb"RIFF....WEBP", "a WebP image", "image"),
    (rb"BM....\x00\x00\x00\x00", "a BMP image", "image"),
    (rb"P[1-6][\s#]", "a Netpbm image", "image"),
    (rb"P7\n", "a PAM image", "unsupported-image"),
    (rb"P[Ff]\s", "a PFM image", "unsupported-image"),
    (rb"\x76\x2f\x31\x01", "an OpenEXR image", "unsupported-image"),
    (rb"\xff\x0a|....JXL ", "a JPEG XL image", "unsupported-image"),
    (rb"....jP  ", "a JPEG 2000 image", "unsupported-image"),
    (rb"....ftyp(hei[cx]|mif1|avif)", "a HEIF or AVIF image", "unsupported-image"),
    (rb"....(ftyp|moov|mdat|wide)", "an MP4 or MOV file", "video"),
    (rb"RIFF....AVI ", "an AVI file", "video"),
    (rb"\x1a\x45\xdf\xa3", "a Matroska or WebM file", "video"),
    (rb"\x30\x26\xb2\x75", "a WMV file", "video"),
    (rb"\x00\x00\x01\xba|(....)?G.{187}(....)?G.{187}(....)?G", "an MPEG stream", "video"),
    (rb"GIF8[79]a", "a GIF file", "unsupported-video"),
    (rb"FLV\x01", "an FLV video", "unsupported-video"),
    (rb"OggS", "an Ogg file", "unsupported-video"),
    (rb"\x06\x0e\x2b\x34", "an MXF video", "unsupported-video"),
    (rb"YUV4MPEG2", "a Y4M video", "unsupported-video"),
    (rb"DKIF", "an IVF video", "unsupported-video"),
    (rb"nut/multimedia", "a NUT video", "unsupported-video"),
    (rb"\.RMF", "a RealMedia video", "unsupported-video"),
    (rb"\x00?\x00\x00\x01", "a video bitstream without a container", "unsupported-video"),
    (rb"#EXTM3U|ffconcat", "a playlist", "document"),
    (rb"version https://git-lfs", "a Git LFS pointer", "document"),
    (rb"(?i)\s*<(!doctype html|html)", "an HTML page", "document"),
    (rb"[^\x00-\x08\x0e-\x1f]+\Z", "a text file", "document"),
    (rb"\Z", "an empty file", "document"),
)


def identify_file(path: Path) -> FileType | None:
    """Return the type that the first bytes of `path` indicate, or None if it is unknown."""
    header = read_bytes(path, HEADER_BYTES)
    for pattern, description, category in SIGNATURES:
        if re.match(pattern, header, re.DOTALL):
            return FileType(description, category)
    return None


def is_truncated(path: Path) -> bool:
    """Return whether `path` is an AVI, MP4 or MOV file that ends inside a top-level chunk."""
    file_size, offset = path.stat().st_size, 0
    with path.open("rb") as file:
        while len(header := file.read(16)) == 16:
            if header.startswith(b"RIFF"):
                (size,) = struct.unpack_from("<I", header, 4)
                if size == 0xFFFFFFFF:  # Written to a pipe, so the size is unknown.
                    return False
                size += 8
            elif re.fullmatch(rb"ftyp|styp|sidx|moov|moof|mdat|free|skip|wide|uuid|meta", header[4:8]):
                size, _, extended_size = struct.unpack(">I4sQ", header)
                size = extended_size if size == 1 else size
            else:
                return False
            if size < 8:  # A size of 0 extends to the end of the file.
                return False
            offset += size
            if offset > file_size:
                return True
            file.seek(offset)
    return False
