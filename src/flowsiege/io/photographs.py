"""The freely licensed photographs that are available offline."""

from importlib.metadata import distribution

import cv2
import numpy as np

# CC0 or public domain, and inside scikit-image's wheel. Its stereo pair is excluded, so that it
# remains a real scene that the bundled network has never seen.
PHOTOGRAPHS = (
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "gravel.png",
    "ihc.png",
    "rocket.jpg",
)


def read_photograph(name: str) -> np.ndarray:
    """Return scikit-image's image `name` as 8-bit RGB, without the cost of importing it."""
    package = distribution("scikit-image")
    content = np.fromfile(str(package.locate_file(f"skimage/data/{name}")), np.uint8)
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR_RGB))
