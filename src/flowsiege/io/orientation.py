"""The eight orientations of a stored frame, numbered 1 to 8 as in EXIF and TIFF."""

from collections.abc import Sequence

import numpy as np

# (transpose, then reverse the rows, then reverse the columns)
OPERATIONS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Return the (H,W,C) `image` as displayed, contiguous. An undefined `orientation` is treated as 1."""
    transpose, reverse_rows, reverse_columns = OPERATIONS.get(orientation, OPERATIONS[1])
    if transpose:
        image = image.swapaxes(0, 1)
    if reverse_rows:
        image = image[::-1]
    if reverse_columns:
        image = image[:, ::-1]
    return np.ascontiguousarray(image)


def convert_display_matrix(matrix: Sequence[int]) -> int:
    """Return the orientation nearest to a row-major 3x3 display `matrix`.

    The matrix maps the stored pixel (x, y) to (a x + c y, b x + d y).
    """
    a, b, _, c, d = matrix[:5]
    operations = (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)
    return next(orientation for orientation in OPERATIONS if OPERATIONS[orientation] == operations)
