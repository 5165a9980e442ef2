"""A workflow: a list of stages that resumes from the results stored by earlier attempts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

log = logging.getLogger("fedrad")


class StopWorkflow(Exception):
    """Raised by a stage to end the workflow without an error. A later attempt can resume it."""


@dataclass(frozen=True)
class Stage[State]:
    """One step of a workflow over a mutable `State`.

    `run` is called in every attempt, unless `skip_if` returns true: the stage's result is already
    stored, or the study does not need it.
    """

    name: str
    run: Callable[[State], None]
    skip_if: Callable[[State], bool] | None = None


@dataclass(frozen=True)
class Workflow[State]:
    """An ordered list of stages."""

    stages: Sequence[Stage[State]]

    def run_stages(self, state: State) -> None:
        """Run each stage that is not skipped, until the last or until `StopWorkflow`."""
        for stage in self.stages:
            if stage.skip_if and stage.skip_if(state):
                continue
            log.debug("Stage: %s", stage.name)
            try:
                stage.run(state)
            except StopWorkflow:
                return
