import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import TinyNet, create_frames, write_frame_directory, write_kitti_directory
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

import flowsiege
from flowsiege import attacks
from flowsiege.datasets import splits
from flowsiege.datasets.discovery import open_data
from flowsiege.datasets.sampling import RandomCropSampler
from flowsiege.datasets.signatures import FrameIndex, FrameSignature, Match
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.errors import InputError

LEVELS = torch.randint(256, (3, 16, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
FRAME = LEVELS / 255
FLOW = torch.arange(640.0).view(2, 16, 20)
VALID = FRAME[0] > 0.5


def create_items(seeds):
    return [tuple(frame[0] for frame in create_frames(seed)) for seed in seeds]


class CountingDataset(Dataset):
    def __init__(self, items, transform=lambda frame: frame):
        self.items = items
        self.transform = transform
        self.read_count = 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.read_count += 1
        return tuple(map(self.transform, self.items[index]))


def dim_randomly(frame):
    return frame * (1 - (torch.rand(()) + np.random.rand() + random.random()) / 10)


@pytest.mark.parametrize(
    "frame",
    [
        LEVELS,
        LEVELS.numpy(),
        LEVELS.permute(1, 2, 0).numpy(),
        LEVELS.flip(0).numpy()[::-1],
        (LEVELS.numpy().astype(np.uint16) * 257).astype(">u2"),
        Image.fromarray(LEVELS.permute(1, 2, 0).numpy()),
        FRAME[None],
        FRAME.double(),
        FRAME.clone().requires_grad_(),
    ],
)
def test_frames_are_converted(frame):
    pairs = open_data([(frame, frame, None, None)])
    frame1, frame2 = pairs[0]
    assert torch.equal(frame1, FRAME)
    assert torch.equal(frame2, FRAME)
    assert frame1.dtype == torch.float32
    assert not frame1.requires_grad
    assert pairs.compute_fingerprint() == open_data([(FRAME, FRAME)]).compute_fingerprint()


@pytest.mark.parametrize(
    ("flow", "valid"),
    [
        (FLOW.numpy(), VALID.numpy()),
        (FLOW.permute(1, 2, 0).numpy(), VALID[None]),
        (FLOW[None].half(), VALID.float()),
        (FLOW, VALID.byte() * 255),
        (FLOW.where(VALID, torch.nan), None),
        (torch.stack([FLOW[0], FLOW[1].where(VALID, -torch.inf)]), None),
        (FLOW.where(VALID, 1e10), torch.ones(16, 20)),
    ],
)
def test_ground_truth_is_converted(flow, valid):
    _, _, actual_flow, actual_valid = open_data([(FRAME, FRAME, flow, valid)])[0]
    assert torch.equal(actual_flow, FLOW * VALID)
    assert torch.equal(actual_valid, VALID)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"frame1": FRAME}, "expected a tuple .* got dict"),
        ((FRAME,), "got 1 element"),
        (("a.png", "b.png"), "frame1 must be a tensor or a NumPy array, got str"),
        ((FRAME, FRAME.permute(1, 2, 0)), "frame2 must have shape .* HWC"),
        ((FRAME.expand(2, -1, -1, -1), FRAME), "not a batch"),
        ((LEVELS.float(), FRAME), "divide by 255"),
        ((FRAME * 2 - 1, FRAME), "normalization"),
        ((LEVELS.long(), FRAME), "got torch.int64"),
        ((FRAME, FRAME.where(VALID, torch.nan)), "frame2 contains NaN"),
        ((FRAME, FRAME[:, 1:]), "frame1 is 16x20, but frame2 is 15x20"),
        ((FRAME, FRAME, FLOW[:, 1:]), "flow is 15x20"),
        ((FRAME, FRAME, FRAME), r"flow must have shape \(2,H,W\)"),
        ((FRAME, FRAME, FLOW, FLOW), "valid must have shape"),
        ((FRAME, FRAME, FLOW, VALID.T), "valid is 20x16"),
    ],
)
def test_invalid_item_is_named(item, cause):
    with pytest.raises(InputError, match=f"^Item 1 of the dataset: .*{cause}"):
        open_data([(FRAME, FRAME), item])


class StreamedDataset(IterableDataset):
    def __iter__(self):
        yield FRAME, FRAME


class UnsizedDataset(Dataset):
    def __getitem__(self, index):
        return FRAME, FRAME


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "empty"),
        (UnsizedDataset(), "no __len__"),
        (StreamedDataset(), "IterableDataset"),
        (DataLoader([(FRAME, FRAME)]), "DataLoader"),
        (iter([]), "got list_iterator"),
        (CountingDataset([(FRAME, FRAME)], lambda frame: 1 / 0), "item 0 of the dataset: ZeroDivisionError"),
    ],
)
def test_invalid_dataset_is_rejected(data, cause):
    with pytest.raises(InputError, match=cause):
        open_data(data)


def test_invalid_item_is_not_skipped_in_training():
    pairs = open_data(CountingDataset([(FRAME, FRAME), (FRAME * 255, FRAME)] * 4))
    sampler = RandomCropSampler(TransformedDataset(pairs), (16, 16), batch_size=20)
    with pytest.raises(InputError, match="divide by 255"):
        sampler.sample_batch()


def test_reads_do_not_alias_the_items():
    item = FRAME.clone(), FRAME.numpy().copy(), FLOW.clone(), VALID.clone()
    open_data([item]).read(0).map_tensors(torch.Tensor.zero_)
    assert all(map(np.array_equal, item, (FRAME, FRAME, FLOW, VALID)))


def test_fingerprint_and_ids_depend_on_content():
    changed = FRAME.clone()
    changed[2, 7, 9] += 1e-3
    items = [
        (FRAME, FRAME),
        (FRAME, changed),
        (FRAME.view(3, 20, 16), FRAME.view(3, 20, 16)),
        (FRAME, FRAME, FLOW),
        (FRAME, FRAME, FLOW, VALID),
    ]
    datasets = [open_data([item]) for item in items]
    assert len({pairs.compute_fingerprint() for pairs in datasets}) == 5
    assert len({pairs.read(0).ids for pairs in datasets}) == 3


def test_fingerprint_reads_each_item_once():
    dataset = CountingDataset([(FRAME, FRAME)] * 6)
    pairs = open_data(dataset)
    dataset.read_count = 0
    assert pairs.compute_fingerprint() == pairs.compute_fingerprint()
    assert pairs.select_pairs(slice(3)).compute_fingerprint() != pairs.compute_fingerprint()
    assert dataset.read_count == 6
    assert not pairs.notes


def test_dataset_with_a_shared_buffer_is_read_correctly_in_threads():
    buffer = torch.empty_like(FRAME)

    class BufferedDataset(CountingDataset):
        def __getitem__(self, index):
            buffer.fill_(index / 8)
            time.sleep(0.002)
            return buffer, buffer

    pairs = open_data(BufferedDataset(range(8)))
    with ThreadPoolExecutor(4) as pool:
        means = [float(batch.frame1.mean()) for batch in pool.map(pairs.read, range(8))]
    assert means == [index / 8 for index in range(8)]


def test_overlap_is_excluded():
    items = create_items(range(4))
    training = splits.exclude_overlap(open_data(items), open_data([items[2][::-1]]))
    assert training.indices == [0, 1, 3]
    assert "1 training pair(s)" in training.notes[0]
    training, evaluated = splits.split_dataset(open_data([*items[:3], items[0]]), None)
    assert (list(training.indices), list(evaluated.indices)) == ([2], [0, 1])


def test_overlap_with_files_is_excluded(tmp_path):
    write_frame_directory(tmp_path / "frames", ["0.png", "1.png"])
    files = open_data(tmp_path / "frames")
    in_memory = open_data([*create_items([11]), *files])
    assert splits.exclude_overlap(in_memory, files).indices == [0]
    assert not len(splits.exclude_overlap(files, in_memory))


def test_training_record_identifies_the_frames():
    items = create_items(range(2))
    sampler = RandomCropSampler(TransformedDataset(open_data(items[:1])), (32, 32))
    frames = FrameIndex(map(FrameSignature.decode, sampler.build_training_record()))
    signatures = TransformedDataset(open_data(items)).identifier.stream_signatures()
    assert list(map(frames.match_pair, signatures)) == [Match.COPY, Match.NONE]


def test_random_augmentation_is_fixed_for_evaluation_and_varies_in_training():
    pairs = open_data(CountingDataset([(FRAME, FRAME)], dim_randomly))
    assert "one fixed draw" in pairs.notes[0]
    assert torch.equal(pairs[0][0], pairs[0][0])
    sampler = RandomCropSampler(TransformedDataset(pairs), (16, 20))
    assert torch.equal(sampler.sample_pair(0).frame1, sampler.sample_pair(0).frame1)
    assert not torch.equal(sampler.sample_pair(0).frame1, sampler.sample_pair(1).frame1)


def test_dataset_with_a_private_generator_gets_a_note():
    rng = np.random.default_rng(0)
    pairs = open_data(CountingDataset([(FRAME, FRAME)], lambda frame: frame * rng.random()))
    assert "other content on each read" in pairs.notes[0]


def test_train_patch_preserves_the_global_random_state():
    model = TinyNet()
    dataset = CountingDataset(create_items(range(2)), dim_randomly)
    expected = random.getstate(), np.random.get_state(), torch.get_rng_state()
    patches = [attacks.train_patch(model, dataset, size=16, steps=4).patch for _ in range(2)]
    assert random.getstate() == expected[0]
    np.testing.assert_equal(np.random.get_state(), expected[1])
    assert torch.equal(torch.get_rng_state(), expected[2])
    assert torch.equal(*patches)


def test_datasets_are_indexed_and_iterated(tmp_path):
    write_kitti_directory(tmp_path / "kitti")
    dataset = TransformedDataset(open_data(tmp_path / "kitti"), crop=(32, 48))
    assert [tuple(tensor.shape[:-2]) for tensor in dataset.pairs[0]] == [(3,), (3,), (2,), ()]
    assert [item[0].shape for item in dataset] == [(3, 32, 48)] * 3
    assert all(map(torch.equal, dataset[-1], open_data(dataset)[2]))
    with pytest.raises(IndexError):
        dataset[3]


def test_command_excludes_overlap_and_reports_augmentation(tmp_path):
    items = create_items(range(3))
    options = {"size": 16, "steps": 2, "quiet": True}
    result = flowsiege.patch(TinyNet(), data=items[:1], train_data=items, out=tmp_path / "a", **options)
    assert any("1 training pair(s) share a frame" in warning for warning in result.warnings)
    result = flowsiege.evaluate(TinyNet(), data=CountingDataset(items, dim_randomly), out=tmp_path / "b")
    assert any("random augmentation" in warning for warning in result.warnings)
