"""Explanations of the metrics and statistical methods, for a reader who is not a statistician."""

from fedrad_common.config.study import Study
from fedrad_common.reporting.document import Bullets, ReportSection
from fedrad_common.statistics.inference import RESAMPLE_COUNT

ALL_SITES = "All sites"


def describe_metrics(study: Study) -> str:
    """Return the note under a table of scores."""
    return (
        f"{study.task_definition.describe_metrics(study)} Under each score is its 95% interval, "
        "which is approximate where sites are pooled. A dash marks an undefined score."
    ).strip()


def build_statistics_section(study: Study, *, is_pooled: bool = True) -> ReportSection:
    """Return the section on statistical methods. `is_pooled` is false in a site's own report."""
    metrics = study.task_definition.get_metrics(study)
    lines = [
        "The sampling unit is the patient: all scans and lesions of one patient stay together. A "
        "case that several runs tested counts once, as their mean. Intervals reflect the sampling "
        "of test patients, not the randomness of training. With under ten patients, the intervals "
        "of means are too narrow.",
        f"A site's own intervals are BCa bootstrap intervals from {RESAMPLE_COUNT:,} resamples.",
    ]
    if is_pooled:
        lines.append(
            "Pooled means are exact. Pooled intervals are approximate BCa intervals, computed "
            "from sums of squares and cubes, because no patient's score leaves a site."
        )
    lines += [metric.method_note for metric in metrics if metric.method_note]
    if is_pooled and any(metric.paired_test == "wilcoxon" for metric in metrics):
        lines.append(
            "The pooled Wilcoxon test is approximate: differences within 4% of each other are tied."
        )
    lines.append(
        "Tests are two-sided. Holm's p corrects for all tests of that score on the same patients."
    )
    return ReportSection("Statistical methods", [Bullets(lines)])
