"""What a generated scene holds and how it moves: a street seen from a car, or drifting shapes."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from flowsiege.datasets.scenes import textures
from flowsiege.datasets.scenes.layers import (
    Layer,
    create_rectangle,
    create_similarity,
    sample_blob,
    sample_layer,
)

MIN_DEPTH = 4.5  # meters; nothing comes so close that it would pass the camera
MAX_DEPTH = 300.0
ZERO_VELOCITY = np.zeros(3)


@dataclass(frozen=True)
class Camera:
    """A moving pinhole camera; x is right, y down and z ahead, in meters."""

    intrinsics: np.ndarray
    rotation: np.ndarray
    translation: np.ndarray

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the (n,2) pixel coordinates of (n,3) `points`."""
        projected = points @ self.intrinsics.T
        return projected[:, :2] / projected[:, 2:]

    def compute_homography(
        self, axis: int, position: float, velocity: np.ndarray = ZERO_VELOCITY
    ) -> np.ndarray:
        """Return the (3,3) homography of an axis-aligned plane from frame 1 to frame 2.

        Args:
            axis: The plane's normal: 0, 1 or 2.
            position: The plane's coordinate along `axis`, in meters.
            velocity: (3,) the plane's, in meters per frame.
        """
        parallax = np.outer(velocity - self.translation, np.eye(3)[axis]) / position
        return self.intrinsics @ self.rotation @ (np.eye(3) + parallax) @ np.linalg.inv(self.intrinsics)

    def project_polygon(self, axis: int, position: float, corners: np.ndarray) -> np.ndarray:
        """Return the (n,2) pixel coordinates of a polygon in an axis-aligned plane.

        Args:
            axis: The plane's normal: 0, 1 or 2.
            position: The plane's coordinate along `axis`, in meters.
            corners: (n,2) the other two coordinates.
        """
        return self.project_points(np.insert(corners, axis, position, axis=1))


def sample_street(rng: np.random.Generator, height: int, width: int) -> list[Layer]:
    """Return a road with walls, trees, poles and moving vehicles, under forward motion.

    Args:
        rng: The source of randomness.
        height: Of the frames, in pixels.
        width: Likewise.
    """
    camera = _sample_car_camera(rng, height, width)
    ground = rng.uniform(1.3, 2.0)
    sky = sample_layer(
        rng, _create_background_outline(height, width), camera.compute_homography(2, MAX_DEPTH)
    )
    if rng.random() < 0.4:
        sky = replace(sky, contrast=rng.uniform(0, 0.3), brightness=rng.uniform(170, 280))
    layers = [sky, *_sample_road(rng, camera, ground)]
    for side in (-1, 1):
        if rng.random() < 0.65:
            x, start = side * rng.uniform(3, 16), max(MIN_DEPTH, rng.uniform(-15, 25))
            wall = create_rectangle(ground - rng.uniform(1, 12), start, ground, start + rng.uniform(10, 90))
            layers.append(
                sample_layer(rng, camera.project_polygon(0, x, wall), camera.compute_homography(0, x))
            )
    for depth in np.sort(np.exp(rng.uniform(np.log(6), np.log(60), rng.integers(4, 14))))[::-1]:
        layers += _sample_upright_object(rng, camera, ground, depth)
    return layers


def sample_drifting_shapes(rng: np.random.Generator, height: int, width: int) -> list[Layer]:
    """Return a background and shapes that shift, rotate and scale in any direction.

    Args:
        rng: The source of randomness.
        height: Of the frames, in pixels.
        width: Likewise.
    """
    size = np.array([width, height])
    speed = np.exp(rng.uniform(np.log(0.06), 0))

    def sample_motion(center: np.ndarray, shift: float, rotation: float) -> np.ndarray:
        offset = (rng.laplace(0, shift * speed, 2) * (1, 0.6)).clip(-150, 150)
        zoom = np.exp(rng.normal(0, rotation * speed / 60))
        return create_similarity(center, rng.normal(0, rotation * speed), zoom, offset)

    background_motion = sample_motion(size * rng.uniform(0, 1, 2), 30, 2)
    layers = [sample_layer(rng, _create_background_outline(height, width), background_motion)]
    for _ in range(rng.integers(2, 9)):
        center = size * rng.uniform(0, 1, 2)
        outline = sample_blob(rng, center, rng.uniform(20, 150, 2))
        layers.append(sample_layer(rng, outline, background_motion @ sample_motion(center, 30, 7)))
    return layers


def _create_background_outline(height: int, width: int) -> np.ndarray:
    """An outline that still fills the frame after any motion."""
    margin = 400 + max(height, width) / 2
    return create_rectangle(-margin, -margin, width + margin, height + margin)


def _sample_car_camera(rng: np.random.Generator, height: int, width: int) -> Camera:
    """A wide windshield view; a smaller frame is a crop from anywhere in it."""
    focal = rng.uniform(600, 850) * max(1, width / 1280)
    center_x = width / 2 + rng.uniform(-1, 1) * max(80, (1320 - width) / 2)
    horizon = height - rng.uniform(120, 230) * max(1, height / 380)
    speed = rng.choice([0, rng.uniform(-0.4, 0.6), rng.uniform(0.3, 2.2)], p=[0.1, 0.15, 0.75])
    rotation = rng.laplace(0, [0.002, 0.01 if rng.random() < 0.5 else 0.002, 0.002]).clip(-0.07, 0.07)
    return Camera(
        np.array([[focal, 0, center_x], [0, focal, horizon], [0, 0, 1]]),
        cv2.Rodrigues(rotation)[0],
        speed * np.array([rng.normal(0, 0.03), rng.normal(0, 0.015), 1]),
    )


def _sample_road(rng: np.random.Generator, camera: Camera, ground: float) -> list[Layer]:
    """Roadside, asphalt and markings, whose long edges show no motion along themselves."""
    motion = camera.compute_homography(1, ground)

    def sample_surface(corners: np.ndarray) -> Layer:
        outline = camera.project_polygon(1, ground, corners)
        return replace(sample_layer(rng, outline, motion), vertical_scale=rng.uniform(0.35, 0.8))

    # The roadside is narrow near the camera, where a rotation would move a wide corner behind it.
    layers = [sample_surface(np.array([[-8, 3], [8, 3], [200, 120], [-200, 120]]))]
    asphalt = sample_surface(create_rectangle(-rng.uniform(2, 8), 3, rng.uniform(2, 8), 120))
    layers.append(replace(asphalt, texture=int(rng.choice(textures.ROAD_SURFACES))))
    for _ in range(rng.integers(0, 5)):
        left, near = rng.uniform(-7, 7), max(3, rng.uniform(-10, 20))
        line = sample_surface(
            create_rectangle(left, near, left + rng.uniform(0.1, 0.4), near + rng.choice([3, 60]))
        )
        layers.append(replace(line, contrast=0.15, brightness=rng.uniform(90, 250)))
    return layers


def _sample_upright_object(
    rng: np.random.Generator, camera: Camera, ground: float, depth: float
) -> list[Layer]:
    x = rng.uniform(-0.9, 0.9) * depth
    kind = rng.choice(["vehicle", "tree", "pole"], p=[0.45, 0.35, 0.2])
    if kind == "vehicle":
        return _sample_vehicle(rng, camera, ground, depth, x * rng.uniform(0.3, 1))
    if kind == "tree":
        radii = rng.uniform(0.6, 3.5, 2)
        corners = sample_blob(rng, np.array([x, ground - radii[1] * rng.uniform(0.7, 1.6)]), radii)
    else:
        corners = create_rectangle(x, ground - rng.uniform(1, 7), x + rng.uniform(0.1, 0.5), ground)
    return [sample_layer(rng, camera.project_polygon(2, depth, corners), camera.compute_homography(2, depth))]


def _sample_vehicle(
    rng: np.random.Generator, camera: Camera, ground: float, depth: float, x: float
) -> list[Layer]:
    """A rear and a side: parked, at the camera's speed, oncoming or crossing."""
    forward_speed = rng.choice(
        [0, camera.translation[2] + rng.normal(0, 0.3), -rng.uniform(0, 1.2)], p=[0.4, 0.4, 0.2]
    )
    forward_speed = max(forward_speed, camera.translation[2] - 0.3 * depth)
    velocity = np.array([rng.normal(0, 0.6) if rng.random() < 0.25 else 0, 0, forward_speed])
    half_width, top = rng.uniform(0.8, 1.6), ground - rng.uniform(1.3, 2.6)
    roof, waist = half_width * rng.uniform(0.6, 1), (top + ground) / 2
    side = np.array([[roof, top], [half_width, waist], [half_width, ground]])
    rear = np.vstack([side, side[::-1] * (-1, 1)]) + np.array([x, 0])
    layers = [
        sample_layer(
            rng, camera.project_polygon(2, depth, rear), camera.compute_homography(2, depth, velocity)
        )
    ]
    if abs(x) > half_width + 0.7:
        side_x = x - np.sign(x) * half_width
        outline = camera.project_polygon(
            0, side_x, create_rectangle(top, depth, ground, depth + rng.uniform(3, 5))
        )
        layers.insert(
            0, replace(layers[0], outline=outline, motion=camera.compute_homography(0, side_x, velocity))
        )
    return layers
