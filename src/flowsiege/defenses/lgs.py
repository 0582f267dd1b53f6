"""Local Gradients Smoothing (Naseer et al. 2019; Lis 2022, section 3.2.2)."""

from torch import Tensor, nn

from flowsiege.defenses.detection import BlockDetector, DetectionSettings

MILD_SETTINGS = {"block": 15, "overlap": 5, "threshold": 0.1, "strength": 2.3}


class LGS(BlockDetector):
    """Darkens the pixels of suspicious blocks whose first derivative is large.

    The gradient flows through the frame and its magnitude; the block decision is a constant.

    Args:
        block: The side of a block in pixels.
        overlap: The overlap of adjacent blocks in pixels.
        threshold: A block is suspicious if its mean normalized magnitude, in [0,1], exceeds this.
        strength: A pixel is darkened by the fraction `strength * magnitude`, at most 1.
    """

    name = "lgs"
    order = 1

    def __init__(self, *, block: int = 15, overlap: int = 5, threshold: float = 0.15, strength: float = 10):
        super().__init__(
            DetectionSettings.from_values(
                block=block, overlap=overlap, threshold=threshold, strength=strength
            )
        )

    def compute_marks(self, kept: Tensor, strength: float) -> dict[str, Tensor]:
        return {"marked": (strength * kept).clamp(0, 1)}

    def apply_marks(self, frames: Tensor, marked: Tensor) -> Tensor:
        return frames * (1 - marked)  # equation 3.15


def is_mild_lgs(defense: nn.Module) -> bool:
    """Return whether the only detector in `defense` is LGS at the settings of its authors."""
    detectors = [part for part in defense.modules() if isinstance(part, BlockDetector)]
    return (
        len(detectors) == 1
        and isinstance(detectors[0], LGS)
        and detectors[0].settings.model_dump() == MILD_SETTINGS
    )
