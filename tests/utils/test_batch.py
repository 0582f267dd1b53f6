import pytest
import torch

from flowsiege import InputError
from flowsiege._utils.memory import require_memory

VALID_FRAMES = torch.full((1, 3, 64, 64), 0.5)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (VALID_FRAMES * 255, "divide by 255"),
        ((VALID_FRAMES * 255).byte(), "divide by 255"),
        (VALID_FRAMES - 1.5, "normalization"),
        (VALID_FRAMES.permute(0, 2, 3, 1), "HWC"),
        (VALID_FRAMES[0], "batch axis"),
        (VALID_FRAMES * float("nan"), "NaN"),
        (VALID_FRAMES.numpy(), "torch tensors"),
        (VALID_FRAMES[..., :60], r"64, 64\) and \(1, 3, 64, 60"),
    ],
)
def test_invalid_tensors_are_named(compact, frame, message):
    with pytest.raises(InputError, match=message):
        compact(VALID_FRAMES, frame)


def test_double_precision_frames_are_accepted(compact):
    assert torch.equal(
        compact(VALID_FRAMES.double(), VALID_FRAMES.double()), compact(VALID_FRAMES, VALID_FRAMES)
    )


def test_frames_beyond_memory_are_rejected_with_the_amount():
    with pytest.raises(InputError, match=r"needs about 3686\.4 GB .*1440x2560.*`resize`"):
        require_memory(1e6, torch.empty(1).expand(1, 3, 1440, 2560), "raft")
