"""Integer image samples of any bit depth."""

import numpy as np


def rescale_samples(samples: np.ndarray, max_value: int) -> np.ndarray:
    """Map `samples` in [0, `max_value`] to the range of uint8 where that is exact, otherwise of uint16."""
    dtype = np.uint8 if 255 % max_value == 0 else np.uint16
    scale = np.iinfo(dtype).max / max_value
    return samples.astype(dtype) if scale == 1 else np.rint(samples * scale).astype(dtype)
