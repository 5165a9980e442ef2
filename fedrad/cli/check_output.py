"""Output of `fedrad client check`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from fedrad.cli.terminal import print_table
from fedrad_client.check.data import DataSummary
from fedrad_client.check.site import SiteCheckResult
from fedrad_common.errors import format_count

MAX_LINES_PER_LIST = 30  # for skipped files and notes; problems are never truncated


def print_check_result(result: SiteCheckResult, *, as_json: bool) -> None:
    """Print the data summary, the skipped files, the notes and the problems."""
    if as_json:
        findings = [
            {"where": issue.location, "cause": issue.cause, "remedy": issue.remedy}
            for issue in result.findings
        ]
        fields = {"ok": not findings, **asdict(result), "findings": findings}
        print(json.dumps(fields, indent=2, default=str))
        return
    rows = _build_data_rows(result.data)
    if result.training:
        device, seconds = result.training["device"], result.training["seconds"]
        rows.append(["Device", f"{device}; one training step took {seconds} s"])
    if result.server:
        rows.append(["Server", f"{result.server} is reachable, and accepts this site"])
    rows += [["Contact sheet", str(path)] for path in result.contact_sheets]
    print_table(rows, align_right=False)

    _print_list("Skipped", _truncate_lines(result.passed_over))
    _print_list("Notes", _truncate_lines(result.notes))
    _print_list("Problems", [str(issue) for issue in result.findings])
    if not result.findings:
        print("\nNo problems.")


def _build_data_rows(data: DataSummary) -> list[list[str]]:
    cases = format_count(data["cases"], "case")
    patients = format_count(data["patients"], "patient")
    rows = [["Readable", f"{cases} of {patients}, {data['cases_with_masks']} with masks"]]
    if data["size"] and data["spacing_mm"]:
        rows.append(["Voxels", _format_range(data["size"])])
        rows.append(["Spacing, mm", _format_range(data["spacing_mm"])])
    for name, structure in data["structures"].items():
        cases = format_count(structure["cases"], "case")
        rows.append([f"Structure {name}", f"in {cases}, median {structure['median_ml']:g} mL"])
    for name, statistics in data["columns"].items():
        text = ", ".join(f"{key}: {value:g}" for key, value in statistics.items())
        rows.append([f"Column {name}", text])
    return rows


def _truncate_lines(lines: list[str]) -> list[str]:
    omitted_count = len(lines) - MAX_LINES_PER_LIST
    if omitted_count <= 0:
        return lines
    return [*lines[:MAX_LINES_PER_LIST], f"{omitted_count} more, which --json lists"]


def _print_list(title: str, lines: list[str]) -> None:
    if lines:
        print(f"\n{title}:", *(f"  - {line}" for line in lines), sep="\n")


def _format_range(quantiles: Mapping[str, Sequence[float]]) -> str:
    low, median, high = ("x".join(f"{n:g}" for n in triple) for triple in quantiles.values())
    return median if low == high else f"median {median}, from {low} to {high}"
