"""Running a training run's steps, with checkpoints, validation, divergence checks, curves and cost."""

import copy
import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch

from flowsiege._utils.progress import track_progress
from flowsiege.commands.train.data import TrainingSets
from flowsiege.commands.train.stages import convert_stage
from flowsiege.config.training import Stage, TrainConfig
from flowsiege.datasets.layouts.listing import MAX_NAMED
from flowsiege.datasets.prefetch import prefetch_items
from flowsiege.diagnostics.samples import convert_data_notes
from flowsiege.errors import InputError
from flowsiege.io.weights import encode_weights
from flowsiege.metrics.pixelwise import compute_endpoint_error, compute_masked_mean
from flowsiege.models.base import FlowModel
from flowsiege.models.foreign import use_evaluation_mode
from flowsiege.runs.checkpoints import decode_state, encode_state
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.optimization_log import create_curve
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Cost, Curve
from flowsiege.structures.batch import Batch
from flowsiege.training.adversary import Adversary
from flowsiege.training.batches import BatchSampler
from flowsiege.training.distributed import DistributedContext
from flowsiege.training.stages import Step, iterate_steps
from flowsiege.training.supervised import Trainer

MAX_EPE = 1e4  # pixels; one step above it has diverged
MAX_DIVERGING_STEPS = 50  # consecutive steps above the divergence threshold
MAX_VALIDATION_PAIRS = 50  # during the training; the final evaluation uses all
DEFAULT_VALIDATION_COUNT = 10
GPU_READER_COUNT = 8
CHECKPOINT = "training"
QUANTITY = "end-point error (px)"


def create_trainer(start: FlowModel, config: TrainConfig, context: DistributedContext) -> Trainer:
    """Return the trainer that a config describes, with its adversary.

    Args:
        start: The initial network.
        config: With its recipe resolved.
        context: Gives the device and the processes.
    """
    adversary = None
    if config.attack:
        adversary = Adversary(
            config.attack,
            context,
            steps=config.attack_steps,
            epsilon=config.epsilon,
            patch_size=config.size,
            seed=config.seed,
        )
    return Trainer(
        start,
        context,
        is_quick=config.recipe == "quick",
        precision=config.precision,
        seed=config.seed,
        adversary=adversary,
    )


class TrainingLoop:
    """All processes take the same steps. Rank 0 also validates and writes the files.

    Args:
        config: With its defaults resolved.
        stages: Those of `config`.
        data: Their datasets.
        start: The initial network, of which a copy is trained.
        context: Gives the device and the processes.
    """

    def __init__(
        self,
        config: TrainConfig,
        stages: list[Stage],
        data: TrainingSets,
        start: FlowModel,
        context: DistributedContext,
    ):
        self.config, self.data, self.context = config, data, context
        self.trainer = create_trainer(start, config, context)
        self.stages = [convert_stage(stage) for stage in stages]
        self.pair_samplers = [data.list_samplers(stage) for stage in stages]
        self.training_record = start.trained_on | data.build_training_record()
        self.step_count = sum(stage.steps for stage in stages)
        self.training_epes: list[float] = []
        self.validation_epes: dict[int, float] = {}  # by the count of completed steps
        self.seconds = 0.0
        self._has_broadcast = False

    def run_main_rank(self, run: RunDirectory) -> ResultPart:
        """Complete the training from its checkpoint in `run`, and return its curves, cost and notes."""
        stored = run.load_checkpoint(CHECKPOINT)
        self._load_state(self._broadcast_message({"state": stored})["state"])
        interval = self.config.validate_every or math.ceil(self.step_count / DEFAULT_VALIDATION_COUNT)
        label = f"Training {self.config.model}"
        pending_state = None
        with track_progress(
            label, self.step_count, len(self.training_epes), quiet=self.config.quiet
        ) as advance:
            for has_diverged in self._run_steps():
                if has_diverged:
                    raise self._handle_divergence(run)
                completed = len(self.training_epes)
                if completed % interval == 0 or completed == self.step_count:
                    self.validation_epes[completed] = self._compute_validation_epe()
                    if not self.validation_epes[completed] < MAX_EPE:  # or NaN
                        raise self._handle_divergence(run)
                # A state is known to be good only once its weights have been through the next step.
                if pending_state and self.training_epes[-1] < self._divergence_threshold:
                    run.save_checkpoint(CHECKPOINT, pending_state.copy, now=True)
                pending_state = copy.deepcopy(self._get_state()) if run.is_due(CHECKPOINT) else None
                advance()
        run.save_checkpoint(CHECKPOINT, self._get_state, now=True)
        return self._summarize_training()

    def run_worker_rank(self) -> None:
        """Take the steps on a rank above 0, unless rank 0 releases it."""
        message = self._broadcast_message(None)
        if message is not None:
            self._load_state(message["state"])
            if any(self._run_steps()):
                raise InputError("Training diverged; see the message of rank 0.")

    def release_worker_ranks(self) -> None:
        """If rank 0 has not started the training, broadcast None so that ranks above 0 exit."""
        if not self._has_broadcast:
            self._broadcast_message(None)

    def encode_weights_file(self) -> bytes:
        """Return the current weights as safetensors, with the network's name and its training record."""
        return encode_weights(self.trainer.export_weights(), self.config.model, self.training_record)

    def _broadcast_message(self, message: Any) -> Any:
        """Return the `message` of rank 0 on every rank, without pickling it."""
        self._has_broadcast = True
        if self.context.world_size == 1:
            return message
        return decode_state(self.context.broadcast_bytes(encode_state(message)))

    def _run_steps(self) -> Iterator[bool]:
        """Yield after each remaining step whether the training has diverged."""
        sampler = BatchSampler(self.config.seed, self.config.augment == "raft", self.context)

        def read_batch(step: Step) -> tuple[Step, Batch]:
            return step, sampler.sample_batch(step, self.pair_samplers[step.stage_index])

        reader_count = 1 if self.context.device.type == "cpu" else GPU_READER_COUNT
        steps = iterate_steps(self.stages, len(self.training_epes))
        start_time = time.perf_counter()
        for step, batch in prefetch_items(read_batch, steps, reader_count):
            epe = self.trainer.run_step(step, batch)
            self.training_epes.append(epe)
            self.seconds += time.perf_counter() - start_time
            recent_minimum = min(self.training_epes[-MAX_DIVERGING_STEPS:])
            yield math.isnan(epe) or epe >= MAX_EPE or recent_minimum >= self._divergence_threshold
            start_time = time.perf_counter()

    @property
    def _divergence_threshold(self) -> float:
        """An EPE in pixels that a converging run stays below."""
        return max(100, 5 * self.training_epes[0])

    @torch.no_grad()
    def _compute_validation_epe(self) -> float:
        dataset, network = self.data.evaluation_set, self.trainer.network
        indices = range(0, len(dataset), math.ceil(len(dataset) / MAX_VALIDATION_PAIRS))
        epes = []
        with use_evaluation_mode(network):
            for pair in prefetch_items(dataset.read, indices):
                pair = pair.to(self.context.device)
                if pair.truth is not None and pair.valid is not None and pair.valid.any():
                    flow = network.compute_flow(pair.frame1, pair.frame2)
                    epes.append(
                        compute_masked_mean(compute_endpoint_error(flow, pair.truth), pair.valid).item()
                    )
        return fmean(epes or [0])

    def _handle_divergence(self, run: RunDirectory) -> InputError:
        """Write the weights of the last checkpoint, if there is one, and return the error to raise."""
        message = f"Training diverged at step {len(self.training_epes)}"
        if not (stored := run.load_checkpoint(CHECKPOINT)):
            return InputError(f"{message}, before its first checkpoint. Start again with a lower --rate.")
        self._load_state(stored)
        run.write_artifact("weights", "last-good.safetensors", self.encode_weights_file())
        return InputError(
            f"{message}. The last good checkpoint, of step {len(self.training_epes)}, is kept: continue "
            f"with --weights {run.path / 'last-good.safetensors'}, a lower --rate and another --out."
        )

    def _get_state(self) -> dict[str, Any]:
        return {
            "trainer": self.trainer.state_dict(),
            "errors": torch.tensor(self.training_epes),
            "validated": self.validation_epes,
            "seconds": self.seconds,
            "unreadable": sorted(self.data.unreadable),
        }

    def _load_state(self, state: dict[str, Any] | None) -> None:
        if state:
            self.trainer.load_state_dict(state["trainer"])
            self.training_epes = state["errors"].tolist()
            self.validation_epes = state["validated"]
            self.seconds = state["seconds"]
            self.data.unreadable.update(state["unreadable"])

    def _summarize_training(self) -> ResultPart:
        seconds_per_step = self.seconds / self.step_count
        training_curve = create_curve(
            "training", QUANTITY, torch.tensor(self.training_epes), seconds_per_step
        )
        validation_curve = Curve(
            name="validation",
            quantity=QUANTITY,
            steps=list(self.validation_epes),
            values=list(self.validation_epes.values()),
        )
        pass_count = sum(step.batch_size for step in iterate_steps(self.stages))
        if self.trainer.adversary:
            pass_count = 2 * pass_count + self.trainer.adversary.pass_count
        datasets = [dataset.pairs for dataset in self.data.sets.values()]
        description = {
            "kind": " + ".join(pairs.name for pairs in datasets) or "generated scenes",
            "pairs": sum(map(len, datasets)) or None,
        }
        notes = [note for pairs in datasets for note in pairs.notes] + sorted(self.data.unreadable)[
            :MAX_NAMED
        ]
        return ResultPart(
            curves=[training_curve, validation_curve],
            diagnostics=convert_data_notes(notes),
            summary={"steps": self.step_count},
            provenance={"precision": self.trainer.precision, "train_data": description},
            cost=Cost(
                steps=self.step_count,
                seconds_per_step=seconds_per_step,
                passes=pass_count * self.context.world_size,
            ),
        )
