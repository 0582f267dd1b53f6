"""The run that `audit` and `patch` share: train the attacks on each defense, then evaluate them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from flowsiege.backends.base import CachedForward
from flowsiege.commands.shared.conditions import run_conditions
from flowsiege.commands.shared.custom_groups import create_custom_groups
from flowsiege.commands.shared.data import open_training_and_evaluation_sets
from flowsiege.commands.shared.patch_groups import (
    PatchSets,
    create_patch_attacks,
    describe_poses,
    select_searched_attack,
)
from flowsiege.commands.shared.patch_plan import PatchPlan
from flowsiege.commands.shared.patch_request import PatchRequest
from flowsiege.commands.shared.patch_training import PatchTrainer
from flowsiege.commands.shared.per_pair import PerPairTrainer
from flowsiege.config.attacks import AttackConfig
from flowsiege.datasets.transformed import TransformedDataset
from flowsiege.evaluation.conditions import AttackGroup, Attacks, Condition
from flowsiege.evaluation.setup import DefendedModel, EvaluationSetup
from flowsiege.io.patches import encode_patch_file
from flowsiege.models.base import FlowModel
from flowsiege.runs.directory import RunDirectory
from flowsiege.runs.parts import ResultPart
from flowsiege.runs.record import Result
from flowsiege.structures.batch import Batch
from flowsiege.structures.diagnostic import Diagnostic
from flowsiege.structures.threats import FixedPose, PlacedPatch

TrainPatch = Callable[[PatchRequest], PlacedPatch]
TrainPatches = Callable[[PatchPlan, TrainPatch], PatchSets]


def run_attacks(
    config: AttackConfig,
    setup: EvaluationSetup,
    train_patches: TrainPatches,
    black_box_networks: Sequence[FlowModel] = (),
) -> Result:
    """Train and evaluate the threat models and the further attacks of a config, against each defense.

    Args:
        config: The options.
        setup: What `config` names.
        train_patches: Requests the patches of each built-in threat model, for each of `setup.targets`.
        black_box_networks: Further networks that it trains on without a gradient.
    """
    training_set, evaluation_set = open_training_and_evaluation_sets(config, config.scene_size)
    first_pair = evaluation_set.read(0).to(setup.device)
    plan = PatchPlan(
        config, setup.components, training_set, setup.source, first_pair, setup.defenses, black_box_networks
    )
    _check_position(config, plan, evaluation_set)
    per_pair = PerPairTrainer(plan) if config.per_pair else None

    def create_conditions(run: RunDirectory) -> tuple[list[Condition], ResultPart]:
        # Users' code runs first, so that it fails before the long training.
        custom_groups, recorded = create_custom_groups(run, plan, setup, training_set, first_pair)
        source = _PatchSource(run, plan, setup, train_patches, per_pair)
        if per_pair is None:
            recorded = source.train_universal_patches() + recorded
        conditions = [
            Condition(target, [*source.create_groups(target), *custom])
            for target, custom in zip(setup.targets, custom_groups, strict=True)
        ]
        return conditions, recorded + ResultPart(diagnostics=list(_diagnose_patch_options(config)))

    return run_conditions(plan.config, setup, evaluation_set, create_conditions, per_pair, **plan.run_options)


class _PatchSource:
    """Holds the patches for all pairs, or with `per_pair` those for the current pair."""

    def __init__(
        self,
        run: RunDirectory,
        plan: PatchPlan,
        setup: EvaluationSetup,
        train_patches: TrainPatches,
        per_pair: PerPairTrainer | None,
    ):
        self.run, self.plan, self.setup = run, plan, setup
        self.train_patches, self.per_pair = train_patches, per_pair
        self.patch_sets: PatchSets = {}
        self.trained_pair: Batch | None = None

    def train_universal_patches(self) -> ResultPart:
        trainer = PatchTrainer(self.plan, self.run)
        self.patch_sets = self.train_patches(self.plan, trainer.train_patch)
        if self.patch_sets:
            *_, first_optimized = next(iter(self.patch_sets.values())).values()
            self.run.write_artifact("patch", "patch.png", encode_patch_file(*first_optimized))
        return trainer.recorded + ResultPart(summary=describe_poses(self.patch_sets))

    def create_groups(self, target: DefendedModel) -> Iterator[AttackGroup]:
        for threat in self.plan.problems:
            searched_attack = select_searched_attack(self.plan.config, target, threat)
            if self.per_pair:
                yield AttackGroup(partial(self._attack_pair, target, threat), threat, searched_attack)
            else:
                yield AttackGroup(self._create_attacks(target, threat), threat, searched_attack)

    def _attack_pair(self, target: DefendedModel, threat: str, cached: CachedForward) -> Attacks:
        assert self.per_pair
        if cached.clean is not self.trained_pair:
            self.patch_sets = self.train_patches(self.plan, partial(self.per_pair.train_patch, cached.clean))
            self.trained_pair = cached.clean
        return self._create_attacks(target, threat)

    def _create_attacks(self, target: DefendedModel, threat: str) -> Attacks:
        patches = self.patch_sets[target.label, threat]
        return create_patch_attacks(self.run, self.plan.config, self.setup, target, threat, patches)


def _check_position(config: AttackConfig, plan: PatchPlan, evaluation_set: TransformedDataset) -> None:
    if config.position is not None:
        pose = FixedPose(config.position, config.shift or (0, 0))
        for frame_size in evaluation_set.read_sizes(quiet=config.quiet):
            plan.problem.placement.check_pose(pose, plan.size, frame_size)


def _diagnose_patch_options(config: AttackConfig) -> Iterator[Diagnostic]:
    given = {"--region": config.region is not None, "--patch-transforms": bool(config.patch_transforms)}
    if not config.list_patch_threats() and not config.attacks and any(given.values()):
        names = " and ".join(name for name, is_given in given.items() if is_given)
        yield Diagnostic("unused-options", "info", f"No patch is trained, so {names} had no effect.")
    if config.has_chosen_pose and (config.copies > 1 or config.motion != "static"):
        message = "--copies and --motion apply to random-pose only. The other threat models have one copy."
        yield Diagnostic("unused-options", "info", message)
