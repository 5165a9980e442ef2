"""The privacy budget that a site has spent, over all rounds, restarts and studies."""

import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypedDict

from pydantic import AwareDatetime, BaseModel

from fedrad_client.privacy.policy import Policy
from fedrad_client.privacy.rejection import RequestRejectedError
from fedrad_common.privacy.accounting import GaussianSteps, compute_epsilon, merge_history
from fedrad_common.protocol.messages import RejectionCode, RunSpec
from fedrad_common.storage import VersionedModel


class LedgerEntry(BaseModel):
    """One run that has used the site's training patients."""

    study: str
    started: AwareDatetime
    unit: Literal["patient", "site"] | None  # None: no DP, so no epsilon bounds the run
    spent: GaussianSteps | None

    @property
    def mechanism(self) -> tuple[str | None, float, float] | None:
        """The unit, noise multiplier and sample rate, which must stay constant during a run."""
        if self.spent is None:
            return None
        return self.unit, self.spent.noise_multiplier, self.spent.sample_rate


class RunBudget(TypedDict):
    """One run in a `BudgetReport`. `unit` and `epsilon` are None without DP."""

    run: str
    study: str
    started: str
    unit: str | None
    epsilon: float | None
    history: list[GaussianSteps]


class BudgetReport(TypedDict):
    """The composed epsilon of all runs, as `fedrad client budget --json` prints it."""

    epsilon: float
    history: list[GaussianSteps]
    delta: float
    max_epsilon: float | None
    runs: list[RunBudget]


class Ledger(VersionedModel):
    """The file `ledger.json`. The keys of `runs` are `STUDY/RUN_ID`."""

    private = True

    runs: dict[str, LedgerEntry] = {}  # noqa: RUF012

    def get_history(self, excluded_run: str | None = None) -> list[GaussianSteps]:
        """Return the merged DP steps of all runs other than `excluded_run`."""
        return merge_history(
            entry.spent for run, entry in self.runs.items() if entry.spent and run != excluded_run
        )

    def build_report(self, policy: Policy) -> BudgetReport:
        """Compute the epsilon of each run and of their composition, at `policy.delta`."""
        runs = [
            RunBudget(
                run=run,
                study=entry.study,
                started=entry.model_dump(mode="json")["started"],
                unit=entry.unit,
                epsilon=compute_epsilon([entry.spent], policy.delta) if entry.spent else None,
                history=[entry.spent] if entry.spent else [],
            )
            for run, entry in self.runs.items()
        ]
        history = self.get_history()
        return BudgetReport(
            epsilon=compute_epsilon(history, policy.delta),
            history=history,
            delta=policy.delta,
            max_epsilon=policy.max_epsilon,
            runs=runs,
        )


class PrivacyAccount:
    """Access to one run's entry in the ledger at `path`. Every call reads the file."""

    def __init__(self, path: Path, run_spec: RunSpec) -> None:
        self._path = path
        self._run_spec = run_spec
        self._study = run_spec.study
        self._key = f"{run_spec.study.name}/{run_spec.run_id}"

    @property
    def spent(self) -> list[GaussianSteps]:
        """The DP steps that the run has taken. Empty without DP."""
        entry = Ledger.load_or_default(self._path).runs.get(self._key)
        return [entry.spent] if entry and entry.spent else []

    @property
    def step_count(self) -> int:
        """The number of DP steps that the run has taken."""
        return sum(steps.count for steps in self.spent)

    def check_privacy_budget(self, policy: Policy, additional_steps: int = 0) -> None:
        """Raise `RequestRejectedError` unless the whole run fits the study's and the site's budget.

        A run that stopped halfway would spend budget without a result. The steps taken so far plus
        `additional_steps` must also be within the plan.
        """
        dp, plan = self._study.privacy.dp, self._run_spec.plan
        if not dp or not plan:
            return
        planned = plan.dp.get_steps(self._study, plan.rounds) if plan.dp else None
        if (
            planned is None
            or self.step_count + additional_steps > planned.count
            or compute_epsilon([planned], dp.delta) > dp.epsilon
        ):
            raise RequestRejectedError(
                RejectionCode.BUDGET,
                f"The server requested more than the study's epsilon of {dp.epsilon:g} allows. "
                "Ask the coordinator to start a new run.",
            )
        if not policy.max_epsilon:
            return
        other_runs = Ledger.load_or_default(self._path).get_history(excluded_run=self._key)
        total = compute_epsilon([*other_runs, planned], policy.delta)
        if total > policy.max_epsilon:
            raise RequestRejectedError(
                RejectionCode.BUDGET,
                f"The study '{self._study.name}' would raise this site's epsilon from "
                f"{compute_epsilon(other_runs, policy.delta):.2f} to {total:.2f}, past its cap of "
                f"{policy.max_epsilon:g}. Ask the coordinator for a smaller epsilon or, to allow "
                f"it, put `max_epsilon: {math.ceil(10 * total) / 10:g}` under `policy:` in "
                "site.yaml.",
            )

    def record_steps(self, step_count: int = 0) -> None:
        """Record that the run has used the training patients, for `step_count` DP steps in total.

        The stored count never decreases. Raises `RequestRejectedError` if the run's DP settings
        differ from those that it was first recorded with.
        """
        dp, plan = self._study.privacy.dp, self._run_spec.plan
        spent = None
        if dp:
            assert plan and plan.dp
            spent = plan.dp.get_steps(self._study, 1)._replace(count=step_count)
        new_entry = LedgerEntry(
            study=self._study.name,
            started=datetime.now(UTC),
            unit=dp.unit if dp else None,
            spent=spent,
        )
        ledger = Ledger.load_or_default(self._path)
        entry = ledger.runs.setdefault(self._key, new_entry)
        if entry.mechanism != new_entry.mechanism:
            raise RequestRejectedError(
                RejectionCode.BUDGET,
                "The server has changed this run's privacy settings. "
                "Ask the coordinator to start a new run.",
            )
        if entry is new_entry or (entry.spent and step_count > entry.spent.count):
            entry.spent = spent
            ledger.save(self._path)
