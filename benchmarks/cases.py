"""What is measured. Each function runs in a fresh process, in an empty directory, and returns seconds."""

import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

import flowsiege
from benchmarks.measure import measure_median_seconds, read_peak_bytes
from flowsiege import Batch, Defended
from flowsiege._utils.devices import keep_freed_memory, select_device
from flowsiege._utils.seeding import create_generator
from flowsiege.attacks import Objective, create_optimizer, optimize
from flowsiege.backends import cache_forward
from flowsiege.commands.train.loop import create_trainer
from flowsiege.commands.train.stages import convert_stage, resolve_stages
from flowsiege.config.training import TrainConfig
from flowsiege.datasets.pairs import FilePair
from flowsiege.datasets.scenes import generate_scene
from flowsiege.defenses.registry import load_defense
from flowsiege.io.flows import FORMATS
from flowsiege.io.images import to_tensor, write_image
from flowsiege.io.patches import add_disc_alpha
from flowsiege.io.videos import Video, write_video
from flowsiege.metrics.pixelwise import compute_cosine, compute_endpoint_error
from flowsiege.models.loading import create_untrained_model
from flowsiege.ops.cpu.frozen import assume_constant_weights
from flowsiege.threat_models import PatchPlacement, PatchThreatModel
from flowsiege.training.batches import BatchSampler
from flowsiege.training.distributed import DistributedContext
from flowsiege.training.stages import Step
from flowsiege.transforms.corruptions import CORRUPTIONS, apply_corruption

QUIET = {"quiet": True, "limit": 1}


def create_scene(size, number=0):
    first, second, flow = generate_scene(create_generator("benchmark", number), *size)
    return to_tensor(first)[None], to_tensor(second)[None], torch.from_numpy(flow).permute(2, 0, 1)


def select_weights(model):
    return None if model in ("flownetc-compact", "dis") else "random"


def time_patch_step(model, defense, size, patch_size, steps):
    """A default run's time per update, with frames and clean passes included."""
    result = flowsiege.patch(
        model,
        weights=select_weights(model),
        defense=defense,
        size=patch_size,
        steps=steps,
        train_crop=size,
        crop=size,
        placements=1,
        **QUIET,
    )
    return result.curves[-1].seconds_per_step


@assume_constant_weights()  # as in a command
def profile_patch_step(model, defense, size):
    """Return the fractions of a patch step's time that its costliest operators take by themselves."""
    cached = cache_forward(_load_defended(model, defense), Batch(*create_scene(size)[:2], ("a",)))
    threat_model = PatchThreatModel(add_disc_alpha(torch.rand(3, 50, 50))[None], "pyramid")
    optimizer = create_optimizer("sign", threat_model.list_variables(), 0.03)
    keep_freed_memory()

    def run_steps():
        return list(optimize(threat_model, Objective(), optimizer, [(n, cached) for n in range(4)], [0]))

    run_steps()
    with torch.profiler.profile() as profile:
        seconds = timeit.timeit(run_steps, number=1)
    fractions = {event.key: event.self_cpu_time_total / 1e6 / seconds for event in profile.key_averages()}
    return sorted(fractions.items(), key=lambda item: -item[1])[:4]


def _load_defended(model, defense):
    network, preprocessing = flowsiege.load_model(model, select_weights(model)), load_defense(defense)
    return Defended(network, preprocessing) if preprocessing else network


def time_dense_step(model, defense, size, patch_size):
    """The same network in plain PyTorch: two whole forward passes and one backward pass."""
    device = select_device(None)
    network = _load_defended(model, defense).to(device, memory_format=torch.contiguous_format)
    # Only frozen weights use the packed CPU kernels. Autograd still skips the gradients that nobody asks for.
    network.requires_grad_(True)
    return time_plain_step(network.compute_flow, size, patch_size, device)


def time_plain_step(compute_flow, size, patch_size, device):
    clean = Batch(*create_scene(size)[:2]).to(device)
    generator, placement = create_generator("benchmark"), PatchPlacement()
    colors = torch.rand(3, patch_size, patch_size, device=device, requires_grad=True)

    def run_step():
        with torch.no_grad():
            reference = compute_flow(clean.frame1, clean.frame2)
        poses = placement.sample_parameters(generator, colors.shape[1:], clean)["poses"]
        attacked = placement(add_disc_alpha(colors)[None], clean, {"poses": poses.to(device)})
        loss = compute_cosine(compute_flow(attacked.frame1, attacked.frame2), reference).mean()
        torch.autograd.grad(loss, colors)[0].cpu()

    return measure_median_seconds(run_step, 2)


def time_map_position(stride):
    result = flowsiege.locate(
        "flownetc", weights="random", patch="stripes:size=102", crop="384x1280", stride=stride, **QUIET
    )
    return result.cost.seconds_per_step


def time_defense(name, pairs):
    """The mean over pairs of forward and backward, since inpainting's time depends on the image."""
    keep_freed_memory()
    defense, times = load_defense(name), []
    for pair in pairs:
        frames = torch.from_numpy(pair).requires_grad_()
        weights = torch.rand_like(frames)
        times.append(
            measure_median_seconds(lambda f=frames, w=weights: torch.autograd.grad(defense(f), f, w))
        )
    return np.mean(times)


def time_pass(model, size, gradient):
    """Return the seconds of a pass, and the bytes per pixel that it adds to the loaded network."""
    network, (frame1, frame2, _) = flowsiege.load_model(model, select_weights(model)), create_scene(size)

    def run_pass(frame1, frame2):
        flow = network(frame1.requires_grad_(gradient), frame2.requires_grad_(gradient))
        if gradient:
            assert torch.autograd.grad(flow.square().mean(), [frame1, frame2])[0].any()

    run_pass(frame1[..., :128, :256].detach(), frame2[..., :128, :256].detach())
    before, started = read_peak_bytes(), time.perf_counter()
    run_pass(frame1, frame2)
    return time.perf_counter() - started, (read_peak_bytes() - before) / (size[0] * size[1])


def time_evaluation(count):
    result = flowsiege.evaluate(patch="stripes", placements=1, limit=count, quiet=True)
    return result.cost.seconds


def time_readers(size):
    frame1, _, flow = create_scene(size)
    times = {}
    for suffix in ".png", ".jpg", ".ppm":
        write_image(f"frame{suffix}", frame1[0])
        times[f"frame {suffix}"] = measure_median_seconds(lambda s=suffix: flowsiege.read_image(f"frame{s}"))
    for suffix in FORMATS:
        flowsiege.write_flow(f"flow{suffix}", flow)
        times[f"flow {suffix}"] = measure_median_seconds(lambda s=suffix: flowsiege.read_flow(f"flow{s}"))
    image = generate_scene(create_generator("benchmark"), *size)[0]
    write_video(Path("clip.mp4"), (np.roll(image, 3 * n, 1) for n in range(20)), 25)

    def read_video():
        video = Video(Path("clip.mp4"))
        for index in range(20):
            to_tensor(video.read_frame(index))

    return times | {"frame of H.264": measure_median_seconds(read_video, 1) / 20}


def time_perturbation_step(model, size, steps):
    """Return the seconds of an I-FGSM step, and of a plain forward and backward pass."""
    result = flowsiege.perturb(
        model, weights=select_weights(model), crop=size, steps=steps, **QUIET | {"limit": 2}
    )
    network = flowsiege.load_model(model, select_weights(model), device="auto")
    frame1, frame2, ground_truth = (part.to(select_device(None)) for part in create_scene(size))

    def run_pass():
        loss = compute_endpoint_error(
            network.compute_flow(frame1.requires_grad_(), frame2.requires_grad_()), ground_truth[None]
        ).mean()
        torch.autograd.grad(loss, [frame1, frame2])[0][0, 0, 0, 0].item()

    return result.cost.seconds_per_step, measure_median_seconds(run_pass, 7)


def time_corruptions(size):
    """Return the slowest severity of each."""
    frame = generate_scene(create_generator("benchmark"), *size)[0]
    return {
        name: max(
            measure_median_seconds(lambda n=name, s=s: apply_corruption(frame, n, s, create_generator(0)), 1)
            for s in range(1, 6)
        )
        for name in CORRUPTIONS
    }


def measure_batch_fractions():
    """Making a batch as a fraction of that and the bundled network's step, both on one thread."""
    keep_freed_memory()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    config = TrainConfig(recipe="quick", precision="float32")
    context = DistributedContext(torch.device("cpu"))
    trainer = create_trainer(create_untrained_model(config.model), config, context)
    batches = BatchSampler(0, True, context)
    steps = [Step(n, n, convert_stage(resolve_stages(config)[0])) for n in range(20)]
    for name, content in zip(("1.ppm", "2.ppm"), create_scene((384, 512)), strict=False):
        write_image(name, content[0])
    flowsiege.write_flow("1.flo", create_scene((384, 512))[2])
    chair = FilePair("a", Path("1.ppm"), Path("2.ppm"), Path("1.flo"))
    step_seconds = measure_median_seconds(
        partial(trainer.run_step, steps[0], batches.sample_batch(steps[0], [])), 5
    )
    fractions = {}
    for name, sources in (
        ("generated scenes", []),
        ("reading and augmenting FlyingChairs", [lambda _: chair.read()]),
    ):
        batch_seconds = measure_median_seconds(
            lambda s=sources: [batches.sample_batch(step, s) for step in steps], 1
        ) / len(steps)
        fractions[name] = batch_seconds / (batch_seconds + step_seconds)
    return fractions


def time_sweep_overhead(count):
    """The command's time per job with one worker, less that of the same calls in a running process."""
    settings = {"patch": "stripes", "limit": 1, "placements": 1}
    lines = [f"{key} = {value!r}" for key, value in {"command": "evaluate", **settings}.items()]
    Path("sweep.toml").write_text("\n".join([*lines, f"grid.seed = {list(range(count))}"]))
    flowsiege.evaluate(**settings, quiet=True, seed=count)
    started = time.perf_counter()
    for seed in range(count):
        flowsiege.evaluate(**settings, quiet=True, seed=seed)
    direct_seconds = time.perf_counter() - started
    return (
        _time_command("sweep", "sweep.toml", "--workers", 1, "--threads", torch.get_num_threads())
        - direct_seconds
    ) / count


def time_report(count):
    """Each run is an audit of KITTI's size: 17 rows on 200 pairs."""
    small = {"size": 16, "steps": 1, "crop": "64x128", "train_crop": "64x128", "placements": 1}
    result = flowsiege.audit(threats=["random-pose"], **small, **QUIET)
    result.samples *= 200
    text = result.to_json()
    for number in range(count):
        run_text = text.replace('"seed": 0', f'"seed": {number % 4}').replace(
            '"size": 16', f'"size": {number // 4}'
        )
        Path(f"all/{number}").mkdir(parents=True)
        Path(f"all/{number}/result.json").write_text(run_text)
    return _time_command("report", "all")


def _time_command(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "flowsiege", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


@torch.no_grad()
def measure_guard_cost(model, size):
    keep_freed_memory()
    network, pair = flowsiege.load_model(model, select_weights(model)), create_scene(size)[:2]
    guarded, plain = (
        measure_median_seconds(partial(variant, *pair))
        for variant in (Defended(network, flowsiege.Guard()), network)
    )
    return guarded / plain
