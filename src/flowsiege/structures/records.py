"""`Sample` and `Row`: the metrics of one condition, on one pair and over all pairs."""

from typing import Any

from pydantic import BaseModel, ConfigDict, PrivateAttr, SerializerFunctionWrapHandler, model_serializer

from flowsiege.structures.threats import RANDOM_POSE

Setting = int | float | str
REQUIRED_METRICS = ("epe", "fl", "deviation", "cosine")


class MetricValues(BaseModel):
    """The metrics of one condition. Those that need ground truth are None without it.

    A custom metric is an extra field. `values["epe"]` and `values.epe` are the same.
    """

    model_config = ConfigDict(extra="allow")

    defense: str
    attack: str
    settings: dict[str, Setting] = {}  # what else distinguishes the condition
    epe: float | None = None
    fl: float | None = None
    deviation: float | None = None
    cosine: float | None = None
    # From here on, a metric that does not apply is omitted from the file.
    clean_epe: float | None = None  # of the unattacked flow, on the pixels that `epe` covers
    angular_error: float | None = None
    squared_error: float | None = None
    truth_cosine: float | None = None
    deviation_fl: float | None = None
    deviation_angle: float | None = None
    deviation_squared: float | None = None
    shift: float | None = None  # distance to the unattacked flow of the undefended network
    flow_length: float | None = None  # the mean norm of the unattacked flow
    best_deviation: float | None = None  # over the patch's positions
    median_deviation: float | None = None
    worst_deviation: float | None = None
    best_epe: float | None = None
    median_epe: float | None = None
    worst_epe: float | None = None
    linf: float | None = None  # measured on the final frames
    l2: float | None = None
    target_distance: float | None = None
    rounded_epe: float | None = None  # of the frames rounded to 8 bits
    rounded_deviation: float | None = None
    rounded_linf: float | None = None

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def get_metric(self, name: str) -> float | None:
        """Return the metric `name`, or None if this condition lacks it."""
        return self.extra_metrics.get(name, vars(self).get(name))

    @property
    def extra_metrics(self) -> dict[str, float]:
        """The metrics that are not fields of this class."""
        return self.model_extra or {}

    @property
    def threat(self) -> str:
        """The threat model that `settings` names; by default, a patch at random poses."""
        return str(self.settings.get("threat", RANDOM_POSE))

    @property
    def condition(self) -> tuple[Any, ...]:
        """The key that a row shares with its samples."""
        return self.defense, self.attack, *self.settings.items()

    @model_serializer(mode="wrap")
    def _omit_missing(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {
            name: value for name, value in dump(self).items() if value is not None or name in REQUIRED_METRICS
        }


class Sample(MetricValues):
    """One pair under one condition, averaged over the patch's placements."""

    id: str
    pixels: float
    valid_pixels: float | None = None  # None: the pair has no ground truth
    # Of a location map, by row and column of its grid; None where a search did not look.
    deviation_map: list[list[float | None]] | None = None
    epe_map: list[list[float | None]] | None = None
    file: str | None = None  # of the tensors that `save` asked for, relative to the run's directory
    _tensors: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def tensors(self) -> dict[str, Any]:
        """The tensors that are yet to be written to `file`."""
        return self._tensors


class Row(MetricValues):
    """One condition over all pairs, with 95 % confidence intervals."""

    pairs: int
    pairs_with_truth: int
    intervals: dict[str, tuple[float, float]] = {}
