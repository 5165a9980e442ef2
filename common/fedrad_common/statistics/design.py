"""The design of a comparison: its methods, the runs of each, and the pairs to test."""

from typing import Annotated, Self

from pydantic import BaseModel, Field

from fedrad_common.config.study import Study

MAX_METHODS, MAX_RUNS = 100, 500
# The method names of a single run. They are stored in statistics.json and metrics.json.
MODEL_METHOD, BASELINE_METHOD = "model", "clinical columns alone"

Token = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class ComparisonDesign(BaseModel):
    """The methods that are scored on the same patients."""

    # The run ids of each method, one for each fold and repeat.
    methods: Annotated[dict[str, list[Token]], Field(min_length=1, max_length=MAX_METHODS)]
    pairs: list[tuple[str, str]] = []  # each is a method and its reference method
    baseline: bool = False  # True: the first method's rows include the clinical baseline's risks

    @classmethod
    def from_run(cls, study: Study, run_id: str) -> Self:
        """Return the design that scores a single run, and its clinical baseline if it has one."""
        return cls(methods={MODEL_METHOD: [run_id]}, baseline=bool(study.clinical))

    @property
    def method_names(self) -> list[str]:
        """The names of all methods, including the baseline."""
        return [*self.methods, BASELINE_METHOD] if self.baseline else list(self.methods)

    @property
    def all_pairs(self) -> list[tuple[str, str]]:
        """`pairs`, followed by each method paired with the baseline."""
        return [*self.pairs, *((name, BASELINE_METHOD) for name in self.methods if self.baseline)]
