"""The tables and plots that each task adds to a comparison of methods."""

import numpy as np
import pytest

from fedrad_common.reporting.comparison import build_difference_tables
from fedrad_common.reporting.document import ReportSection
from fedrad_common.reporting.page import write_report_page
from fedrad_common.reporting.results import ReportResults, build_result_sections
from fedrad_common.statistics.analysis import compute_local_results
from fedrad_common.statistics.design import ComparisonDesign
from tests.support import lesions, nodules, scans

DESIGN = ComparisonDesign(methods={"old": ["a" * 16], "new": ["b" * 16]}, pairs=[("new", "old")])
RISK_FILES = {"risks", "confusion", "difference-in-auc", "difference-in-brier", "risks-by-class"}
CURVE_FILES = {"roc", "decision-curve", "reliability"}
MASK_FILES = {"outlines", "difference-in-dice"}


def create_rows(rng):
    """Return result rows with the columns of every task."""
    return [
        {"case_id": str(index), "patient": str(index), "part": ("head", "tail")[index % 2]}
        | {"dice": rng.random(), "truth": index % 2, "probability": rng.random()}
        | {"triage": "review", "coverage": 1, "size": "3 to 6 mm"}
        for index in range(12)
    ]


@pytest.mark.parametrize(
    ("create_study", "expected_files"),
    [
        (scans.create_study, {*MASK_FILES, "by-part"}),
        (lesions.create_study, {*RISK_FILES, *CURVE_FILES, "calls-by-site"}),
        (
            nodules.create_study,
            {*MASK_FILES, *RISK_FILES, *CURVE_FILES, "triage", "dice-by-size"}
            | {"subgroup-1-dice", "subgroup-1-auc"},
        ),
    ],
    ids=["segmentation", "outcome", "nodule"],
)
def test_comparison_exports_the_tables_and_plots_of_its_task(
    tmp_path, create_study, expected_files
):
    study, rng = create_study(), np.random.default_rng(0)
    rows_by_run = {run_id: create_rows(rng) for (run_id,) in DESIGN.methods.values()}
    results = compute_local_results(study, DESIGN, rows_by_run)
    tables = [
        *study.task_definition.build_score_tables(study, results),
        *build_difference_tables(study, {"a": results}, DESIGN.pairs),
    ]
    task_sections = build_result_sections(study, ReportResults(results, sites={"a": results}))
    write_report_page(tmp_path, study, [ReportSection("Scores", tables), *task_sections])
    exported = [*tmp_path.glob("tables/*.csv"), *tmp_path.glob("figures/*.svg")]
    assert {path.stem for path in exported} == expected_files
