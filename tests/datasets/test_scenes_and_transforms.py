import numpy as np
import torch
from helpers import create_frames

from flowsiege import Batch
from flowsiege.datasets import splits
from flowsiege.datasets.scenes.layers import Layer, create_rectangle, render_layers
from flowsiege.datasets.scenes.layouts import Camera, sample_street
from flowsiege.datasets.transforms import center_crop, resize_batch, sample_scaled_crop
from flowsiege.ops.warp import warp_image


def test_ground_truth_explains_the_second_frame_better_than_any_nearby_flow():
    scenes = splits.create_evaluation_scenes(6, None)
    batch = Batch.concatenate_batches([scenes.read(n) for n in range(6)])

    def compute_residual(du, dv):
        flow = batch.truth + torch.tensor([du, dv]).view(2, 1, 1)
        return (warp_image(batch.frame2, flow, "border") - batch.frame1).abs().clamp(max=0.1).mean()

    assert all(
        compute_residual(0, 0) < compute_residual(*offset)
        for offset in [(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)]
    )


def test_a_shifted_layer_is_shifted_exactly():
    shift = np.array([[1.0, 0, 5], [0, 1, -3], [0, 0, 1]])
    layer = Layer(create_rectangle(-99, -99, 199, 199), shift, texture=0, contrast=1, brightness=128)
    first, second, flow = render_layers(np.random.default_rng(0), [layer], 40, 50)
    assert np.array_equal(flow, np.broadcast_to([5, -3], flow.shape))
    assert np.abs(first[3:, :-5].astype(int) - second[:-3, 5:]).mean() < 0.1


def test_a_planes_homography_moves_its_points_as_the_camera_sees_them():
    camera = Camera(np.array([[700, 0, 600], [0, 700, 180], [0, 0, 1.0]]), np.eye(3), np.array([0.1, 0, 1]))
    point = np.array([[2, 1.6, 12]])
    moved = camera.compute_homography(1, 1.6) @ [*camera.project_points(point)[0], 1]
    assert np.allclose(moved[:2] / moved[2], camera.project_points(point - camera.translation)[0])


def test_no_surface_moves_behind_the_camera():
    for seed in range(1000):
        for layer in sample_street(np.random.default_rng(seed), 256, 448):
            assert (layer.outline @ layer.motion[2, :2] + layer.motion[2, 2] > 0).all()


def test_scenes_repeat_and_training_ones_are_not_evaluated_ones():
    evaluated, training = splits.create_evaluation_scenes(8, None), splits.create_training_scenes(None)
    assert torch.equal(evaluated.read(0).frame1, evaluated.read(0).frame1)
    assert not torch.equal(evaluated.read(0).frame1, training.read(0).frame1)


def test_resized_sparse_ground_truth_is_scaled_and_never_blended():
    valid = torch.rand(1, 64, 96) < 0.3
    truth = torch.tensor([8.0, 4.0]).view(1, 2, 1, 1) * valid
    resized = resize_batch(Batch(*create_frames(), ("a",), truth, valid), (16, 48))
    assert 0.2 < resized.valid.float().mean() < 0.4
    assert resized.truth[0][:, resized.valid[0]].unique(dim=1).tolist() == [[4], [1]]


def test_center_crop_rounds_its_offset_down():
    frame1, frame2 = create_frames()
    assert torch.equal(center_crop(Batch(frame1, frame2), (61, 91)).frame1, frame1[..., 1:62, 2:93])


def test_a_crop_has_its_size_even_from_smaller_frames():
    rng = np.random.default_rng(0)
    crop = sample_scaled_crop(Batch(*create_frames()), rng, (128, 64), rng.uniform(1, 1.5, 2))
    assert crop.size == (128, 64)
