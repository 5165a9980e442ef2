"""The declarations that all tasks with a binary `target` share."""

from collections.abc import Iterator

from fedrad_common.config.study import Study
from fedrad_common.disclosure import Disclosure
from fedrad_common.tasks.definition import TARGET_REQUIRED, TaskDefinition


class ClassificationDefinition(TaskDefinition):
    """A task that predicts the probability that the study's `target` column is 1."""

    required_keys = TARGET_REQUIRED
    limitations = ("Its risks are valid only where the outcome has these sites' prevalence.",)

    def list_disclosures(self, study: Study) -> Iterator[Disclosure]:
        yield Disclosure(
            f"Also sent for planning: how many {study.planning_split_name} cases have each outcome."
        )
        yield Disclosure(
            "Also sent once with the test scores: a histogram of the test cases' risks.",
            applies_to_evaluation=True,
        )

    def get_case_columns(self, study: Study) -> dict[str, str]:
        return {"truth": str(study.target), "probability": "Risk", "predicted": "Predicted"}
