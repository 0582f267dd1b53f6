import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import (
    TinyNet,
    compute_relative_error,
    convert_to_frames,
    create_frames,
    create_scene,
    write_frame_directory,
    write_kitti_directory,
)

import flowsiege
from flowsiege import InputError
from flowsiege.attacks.registry import PERTURBATION_ATTACKS
from flowsiege.commands.train.loop import create_trainer
from flowsiege.commands.train.stages import convert_stage, resolve_stages
from flowsiege.config.training import TrainConfig
from flowsiege.models.loading import create_untrained_model
from flowsiege.runs.directory import RunDirectory
from flowsiege.training.batches import BatchSampler
from flowsiege.training.distributed import DistributedContext
from flowsiege.training.stages import Step
from flowsiege.training.supervised import Trainer

SMALL_OPTIONS = {
    "steps": 8,
    "batch_size": 2,
    "train_crop": "64x128",
    "crop": "64x128",
    "limit": 1,
    "quiet": True,
}
ATTACK_OPTIONS = {"attack_steps": 2, "scoring_steps": 1, "size": 16}
SINGLE_PROCESS = DistributedContext(torch.device("cpu"))


def create_step_and_batch(config):
    step = Step(9, 9, convert_stage(resolve_stages(config)[0]))
    return step, BatchSampler(0, False, SINGLE_PROCESS).sample_batch(step, [])


def create_labeled_pairs(seeds):
    return [
        (convert_to_frames(first)[0], convert_to_frames(second)[0], torch.from_numpy(flow).permute(2, 0, 1))
        for first, second, flow in map(create_scene, seeds)
    ]


def convert_to_dataset(pairs):
    return torch.utils.data.TensorDataset(*map(torch.stack, zip(*pairs, strict=True)))


@pytest.fixture
def sampled_ids(monkeypatch):
    """The ids of the pairs that training draws from its datasets."""
    sample_pair = BatchSampler._sample_pair
    ids = set()

    def record_pair(*arguments):
        pair = sample_pair(*arguments)
        ids.update(pair.ids)
        return pair

    monkeypatch.setattr(BatchSampler, "_sample_pair", record_pair)
    return ids


def load_weights(run):
    return safetensors.torch.load_file(Path(run) / "weights.safetensors")


@pytest.mark.parametrize(
    "model", ["robust-flownetc-compact", "pwcnet", "spynet", "raft-small:iterations=2", "raft:iterations=2"]
)
def test_steps_fit_a_repeated_batch(model):
    recipe = "quick" if "compact" in model else "standard"
    config = TrainConfig(recipe=recipe, precision="float32", steps=100, batch_size=1, train_crop="60x70")
    trainer = create_trainer(create_untrained_model(model), config, SINGLE_PROCESS)
    epes = [trainer.run_step(*create_step_and_batch(config)) for _ in range(12)]
    assert min(epes[-3:]) < 0.9 * epes[0]


@pytest.mark.parametrize("model", ["flownetc", "robust-flownetc", "flownets", "flownet2"])
def test_the_large_networks_get_a_gradient_on_every_weight(model):
    config = TrainConfig(recipe="standard", precision="float32", batch_size=1, train_crop="64x64")
    trainer = create_trainer(create_untrained_model(model), config, SINGLE_PROCESS)
    step, batch = create_step_and_batch(config)
    trainer.objective(batch, step)[0].backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in trainer.network.parameters())


@pytest.mark.parametrize("model", ["flownetc-compact", "pwcnet", "spynet", "raft-small:iterations=2"])
def test_mixed_precision_gives_nearly_the_same_loss(model):
    network, losses = create_untrained_model(model), []
    for precision in "float32", "bfloat16":
        config = TrainConfig(recipe="standard", precision=precision, batch_size=1, train_crop="64x64")
        step, batch = create_step_and_batch(config)
        losses.append(create_trainer(network, config, SINGLE_PROCESS).objective(batch, step)[0].item())
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert losses[1] != losses[0]


def test_float16_scales_its_gradient_and_learns():
    config = TrainConfig(recipe="standard", precision="float16", steps=100, batch_size=1, train_crop="32x32")
    trainer = create_trainer(flowsiege.Foreign(TinyNet()), config, SINGLE_PROCESS)
    epes = [trainer.run_step(*create_step_and_batch(config)) for _ in range(40)]
    assert trainer.scaler.get_scale() > 1
    assert min(epes) < epes[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"final_crop": "128x128"},
        {"attack": "patch", **ATTACK_OPTIONS},
        {"attack": "universal", **ATTACK_OPTIONS},
        {"weights": "bundled", "stages": ["custom:steps=3", "custom:steps=5,rate=1e-5"]},
    ],
)
def test_interrupted_training_resumes_to_the_same_loadable_weights(monkeypatch, settings):
    uninterrupted = flowsiege.train(out="uninterrupted", **SMALL_OPTIONS, **settings)
    run_step = Trainer.run_step
    indices = []

    def fail_at_step_5(self, step, batch):
        if step.global_index == 5:
            raise ZeroDivisionError
        return run_step(self, step, batch)

    def record_step(self, step, batch):
        indices.append(step.global_index)
        return run_step(self, step, batch)

    with monkeypatch.context() as patched:
        patched.setattr(RunDirectory, "is_due", lambda *_: True)
        patched.setattr(Trainer, "run_step", fail_at_step_5)
        with pytest.raises(ZeroDivisionError):
            flowsiege.train(out="resumed", **SMALL_OPTIONS, **settings)
    monkeypatch.setattr(Trainer, "run_step", record_step)
    resumed = flowsiege.train(out="resumed", **SMALL_OPTIONS, **settings)
    assert indices == [4, 5, 6, 7]
    weights = resumed.folder / "weights.safetensors"
    assert weights.read_bytes() == (uninterrupted.folder / "weights.safetensors").read_bytes()
    assert (resumed.rows, resumed.curves[1]) == (uninterrupted.rows, uninterrupted.curves[1])
    evaluated = flowsiege.evaluate(weights=weights, crop="64x128", limit=1, quiet=True)
    assert evaluated.rows[0].epe == pytest.approx(uninterrupted.row(weights="after").epe, rel=1e-4)


def test_divergence_stops_the_run_and_keeps_good_weights(monkeypatch):
    monkeypatch.setattr(RunDirectory, "is_due", lambda *_: True)
    stages = ["custom:steps=3", "custom:steps=20,rate=1e6"]
    with pytest.raises(InputError, match=r"diverged at step \d.*checkpoint, of step 3.*last-good"):
        flowsiege.train(weights="bundled", stages=stages, validate_every=100, out="run", **SMALL_OPTIONS)
    good, start = flowsiege.load_model(weights="run/last-good.safetensors"), flowsiege.load_model()
    assert 0 < compute_relative_error(good(*create_frames()), start(*create_frames())) < 0.5
    assert not Path("run/result.json").exists()


@pytest.mark.parametrize("settings", [{}, {"attack": "ifgsm", "attack_steps": 1, "scoring_steps": 1}])
def test_two_processes_make_the_update_of_one_with_the_doubled_batch(settings):
    settings = SMALL_OPTIONS | settings | {"steps": 2, "batch_size": 1, "rate": 1e-3}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = [text for key, value in settings.items() for text in (f"--{key.replace('_', '-')}", str(value))]
    options.remove("True")
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [
        sys.executable,
        *launch.split(),
        "-m",
        "flowsiege",
        "train",
        *options,
        "--out",
        "two",
        "--json",
    ]
    printed = subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=200)
    assert json.loads(printed)["provenance"]["processes"] == 2
    flowsiege.train(out="doubled", **settings | {"batch_size": 2})
    flowsiege.train(out="single", **settings)
    two, doubled, single = (
        torch.cat([tensor.flatten().float() for tensor in load_weights(run).values()])
        for run in ("two", "doubled", "single")
    )
    assert (two - doubled).norm() < 0.03 * (single - doubled).norm()


@pytest.mark.parametrize("attack", [*PERTURBATION_ATTACKS, "universal", "patch"])
def test_an_adversary_doubles_the_batch_and_leaves_the_network_as_it_was(attack):
    config = TrainConfig(
        attack=attack, epsilon=0.02, attack_steps=2, size=24, train_crop="64x128", batch_size=1
    )
    network = flowsiege.load_model().requires_grad_().train()
    _, clean = create_step_and_batch(config)
    network.conv1.eval()
    both = create_trainer(network, config, SINGLE_PROCESS).adversary.append_attacked(network, clean, 0)
    assert both.frame1[:1].equal(clean.frame1)
    assert (network.training, network.conv1.training) == (True, False)
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())
    change = (both.frame1[1] - clean.frame1[0]).abs()
    if attack == "patch":
        assert change.any()
        assert not (change * both.valid[1]).any()
        return
    assert 0 < (change.square().mean().sqrt() if attack == "pcfa" else change.max()) <= 0.02 * 1.5
    before, after = (network(both.frame1, both.frame2) - both.truth).norm(dim=1).mean((1, 2))
    assert after > before


def test_adversarial_training_is_evaluated_before_and_after_with_an_unseen_attack(run_cli):
    arguments = "--attack mifgsm --epsilon 2/255 --steps 1 --train-crop 64x64 --crop 64x64 --limit 1"
    status, out, _ = run_cli("train", *arguments.split(), "--scoring-steps", 2, "--out", "run")
    assert status == 0
    assert "Under fresh ifgsm within 0.007843, the EPE goes from" in out
    actual = [(row.attack, row.settings["weights"]) for row in flowsiege.load_result("run").rows]
    assert actual == [(a, label) for label in ("before", "after") for a in ("none", "noise", "ifgsm", "pgd")]


@pytest.mark.parametrize("options", [{}, {"train_data": "kitti"}])
def test_validation_pairs_are_never_trained_on(sampled_ids, options):
    write_kitti_directory(Path("kitti"), scenes=5)
    result = flowsiege.train(data="kitti", steps=8, train_crop="64x64", quiet=True, **options)
    assert [sample.id for sample in result.samples] == ["000000"]
    assert sampled_ids == {"000001", "000002", "000003", "000004"}
    later = flowsiege.evaluate(weights=result.folder / "weights.safetensors", data="kitti", quiet=True)
    assert any("trained on 4 of the 5" in warning for warning in later.warnings)


def test_in_memory_data_is_split_into_disjoint_sets(sampled_ids):
    result = flowsiege.train(
        TinyNet(), data=create_labeled_pairs(range(5)), steps=12, train_crop="64x64", quiet=True
    )
    assert {sample.id[:6] for sample in result.samples} == {"000000"}
    assert {pair_id[:6] for pair_id in sampled_ids} == {"000001", "000002", "000003", "000004"}


def test_in_memory_training_data_excludes_copies_of_evaluated_pairs(sampled_ids):
    datasets = {"data": create_labeled_pairs([1]), "train_data": create_labeled_pairs(range(3))}
    flowsiege.train(TinyNet(), steps=8, train_crop="64x64", quiet=True, report=False, **datasets)
    assert {pair_id[:6] for pair_id in sampled_ids} == {"000000", "000002"}


def test_all_forms_of_in_memory_training_data_give_the_same_weights():
    pairs = create_labeled_pairs(range(3))
    settings = SMALL_OPTIONS | {
        "steps": 2,
        "data": create_labeled_pairs([7]),
        "crop": None,
        "train_crop": "64x64",
    }
    forms = [pairs, [pairs], convert_to_dataset(pairs), flowsiege.open_data(pairs)]
    results = [flowsiege.train(TinyNet(), train_data=data, report=False, **settings) for data in forms]
    assert len({(result.folder / "weights.safetensors").read_bytes() for result in results}) == 1
    assert [result.provenance["train_data"]["pairs"] for result in results] == [3, 3, 3, 3]


def test_paths_and_objects_mix_and_are_identified_by_content():
    write_kitti_directory(Path("kitti"), scenes=2)
    settings = SMALL_OPTIONS | {"steps": 1, "train_crop": "64x64", "out": "run", "report": False}
    result = flowsiege.train(train_data=["kitti", create_labeled_pairs([5, 6, 7])], **settings)
    assert result.provenance["train_data"]["pairs"] == 5
    reused = flowsiege.train(train_data=["kitti", create_labeled_pairs([5, 6, 7])], **settings)
    assert reused.cost == result.cost
    with pytest.raises(InputError, match="stages was"):
        flowsiege.train(train_data=["kitti", create_labeled_pairs([5, 6, 8])], **settings)


def test_custom_metrics_and_saved_flows_cover_the_final_evaluation():
    def compute_mean_u(flow, inputs):
        return flow[:, 0].mean((1, 2))

    settings = SMALL_OPTIONS | ATTACK_OPTIONS | {"steps": 1, "attack": "patch"}
    result = flowsiege.train(metrics={"mean_u": compute_mean_u}, save="flows", **settings)
    assert [row.attack for row in result.rows] == 2 * [
        "none",
        "noise",
        "ifgsm",
        "mifgsm",
        "noise-patch",
        "patch",
    ]
    assert result.charts[0].name == "robustness"
    for sample, row in zip(result.samples, result.rows, strict=True):
        flow = safetensors.torch.load_file(result.folder / sample.file)["flow"]
        assert row["mean_u"] == pytest.approx(flow[:, 0].mean().item(), abs=1e-4)


def test_a_users_module_is_trained_as_a_copy():
    module = TinyNet()
    flowsiege.train(module, out="run", **SMALL_OPTIONS)
    assert module.conv.weight.equal(TinyNet().conv.weight)
    assert module.conv.weight.requires_grad
    module.load_state_dict(load_weights("run"))
    assert not module.conv.weight.equal(TinyNet().conv.weight)


def test_weights_record_their_dilation():
    flowsiege.train("flownetc-compact:dilation=2", out="run", **SMALL_OPTIONS | {"steps": 1})
    assert flowsiege.load_model(weights="run/weights.safetensors").receptive_field == 61
    for weights in "run/weights.safetensors", None:
        with pytest.raises(InputError, match="was trained as"):
            flowsiege.load_model("flownetc-compact:dilation=4", weights)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "dis"}, "no weights to train"),
        ({"model": "spynet", "recipe": "quick"}, "FlowNetC family"),
        ({"train_data": "frames"}, "has ground truth"),
        ({"stages": "chair"}, "Did you mean 'chairs'"),
        ({"stages": "chairs"}, "needs its data"),
        ({"stages": "custom:step=3"}, "Did you mean 'steps'"),
        ({"attack": "ifgms"}, "Did you mean 'ifgsm'"),
        ({"model": TinyNet(), "weights": "bundled"}, "weights must be None"),
        ({"train_data": [(torch.zeros(3, 64, 96), torch.ones(3, 64, 96))]}, "Pair 0 .* no ground truth"),
        ({"epsilon": 0.1}, "Give `attack`"),
        ({"attack": "patch", "train_crop": "64x64"}, "larger than the frames"),
    ],
)
def test_bad_settings_raise_before_any_step(settings, message):
    write_frame_directory(Path("frames"), ["1.png", "2.png"])
    with pytest.raises(InputError, match=message):
        flowsiege.train(**settings)
    assert not Path("runs").exists()
