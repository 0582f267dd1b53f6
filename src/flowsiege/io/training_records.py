"""Training records: the encoded signatures of the frames that a patch or perturbation was trained on."""

import zlib
from pathlib import Path

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from flowsiege.errors import InputError

MAX_RECORD_BYTES = 2**27

_records = WeakTensorKeyDictionary()


def attach_training_record(tensor: Tensor, record: frozenset[str]) -> Tensor:
    """Associate `record` with `tensor`, and return `tensor`. Tensors derived from it do not inherit it."""
    _records[tensor] = record
    return tensor


def get_training_record(tensor: Tensor | None) -> frozenset[str]:
    """Return the record that is attached to `tensor`, or an empty one."""
    return frozenset() if tensor is None else _records.get(tensor, frozenset())


def compress_record(record: frozenset[str]) -> bytes:
    """Return the sorted lines of `record`, compressed with zlib."""
    return zlib.compress("\n".join(sorted(record)).encode("ascii"))


def decompress_record(content: bytes, path: Path) -> frozenset[str]:
    """Invert `compress_record`. `path` is the file that holds `content`."""
    message = f"The list of training frames in {path} is damaged. Copy the file from its run again."
    decompressor = zlib.decompressobj()
    try:
        text = decompressor.decompress(content, MAX_RECORD_BYTES).decode("ascii")
    except (zlib.error, UnicodeDecodeError) as error:
        raise InputError(message) from error
    if not decompressor.eof:
        raise InputError(message)
    return frozenset(text.split())
