"""The registry of the commands that keep a run directory. Each is `flowsiege.commands.NAME.COMMAND`."""

from pkgutil import resolve_name

from flowsiege.config.evaluation import EvaluationConfig

CONFIG_REFERENCES = (
    "flowsiege.config.attacks:AuditConfig",
    "flowsiege.config.attacks:PatchConfig",
    "flowsiege.config.evaluation:EvaluateConfig",
    "flowsiege.config.studies:LocateConfig",
    "flowsiege.config.studies:PatternsConfig",
    "flowsiege.config.studies:TransferConfig",
    "flowsiege.config.studies:TuneConfig",
    "flowsiege.config.studies:InspectConfig",
    "flowsiege.config.perturbations:PerturbConfig",
    "flowsiege.config.perturbations:CorruptConfig",
    "flowsiege.config.training:TrainConfig",
)
CONFIG_TYPES: dict[str, type[EvaluationConfig]] = {
    config_type.command: config_type for config_type in map(resolve_name, CONFIG_REFERENCES)
}
