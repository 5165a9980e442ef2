"""Scores by subgroup, and the tests between groups."""

from collections.abc import Sequence
from functools import partial

from fedrad_common.config.study import Study
from fedrad_common.reporting.comparison import get_test_cells, list_methods
from fedrad_common.reporting.document import Block, Cell, ReportSection, Score, Table, Text
from fedrad_common.reporting.formatting import get_headline_metrics, get_title
from fedrad_common.statistics.results import StatisticalResults

_SUPPRESSION_NOTE = (
    "A site suppresses a subgroup in which it has too few patients, so these scores may cover "
    "fewer cases than the main results. Each site's own report has all of its subgroups."
)


def count_group_cases(
    results: StatisticalResults, subgroup: str, groups: Sequence[str], metric_name: str
) -> dict[str, float]:
    """Return the case count of each of `groups` that has an estimate, in the same order."""
    counts = {
        estimate.group: estimate.count
        for estimate in results.figures
        if (estimate.subgroup, estimate.measure, estimate.against) == (subgroup, metric_name, "")
    }
    return {group: counts[group] for group in groups if group in counts}


def build_subgroup_section(
    study: Study, results: StatisticalResults, *, is_pooled: bool = True
) -> ReportSection:
    """Return a table for each subgroup and headline score. A site's report is not `is_pooled`."""
    subgroups = {**study.task_definition.subgroups, **study.subgroup_names}
    blocks: list[Block] = []
    for number, (subgroup, groups) in enumerate(subgroups.items(), start=1):
        for name in get_headline_metrics(study):
            case_counts = count_group_cases(results, subgroup, groups, name)
            if not case_counts:
                continue
            reference = groups[0]
            tested_groups = [
                g for g in case_counts if g != reference and subgroup in study.subgroups
            ]
            header = ["Method", *(f"{group} ({n:.0f})" for group, n in case_counts.items())]
            for group in tested_groups:
                header += [f"({group}) minus ({reference})", "p", "Holm's p"]
            rows = []
            for method in list_methods(results):
                get_estimate = partial(results.of, method, name, subgroup=subgroup)
                row: list[Cell] = [method]
                row += [Score.from_estimate(get_estimate(group=group)) for group in case_counts]
                for group in tested_groups:
                    row += get_test_cells(get_estimate(group=group, against=reference))
                rows.append(row)
            caption = f"{get_title(study, name)} by {subgroup}, with each group's number of cases"
            blocks.append(Table(f"subgroup-{number}-{name}", caption, header, rows))
    if subgroups and is_pooled:
        note = _SUPPRESSION_NOTE if blocks else "No site has enough test patients in a subgroup."
        blocks.append(Text(note, "quiet"))
    return ReportSection("Subgroups", blocks)
