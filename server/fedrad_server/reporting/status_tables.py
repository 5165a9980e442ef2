"""Formats a `Status` as table rows, for both the terminal and the dashboard."""

from rich.filesize import decimal

from fedrad_common.privacy.accounting import format_epsilon
from fedrad_server.reporting.status import RunStatus, Status
from fedrad_server.run.events import CONNECTED_STATE

_STATE_DESCRIPTIONS = {
    "interrupted": "interrupted; the same command resumes it",
    "failed": "failed; see the last event",
}


def build_summary_rows(status: Status) -> list[list[str]]:
    """Return [title, value] rows for the run's state, progress, scores and privacy."""
    rows = [["State", _STATE_DESCRIPTIONS.get(status["state"], status["state"])]]
    if "study" not in status:
        return rows
    if status["evaluation"]:
        return [*rows, ["Work", status["activity"] or "Testing finished models"]]
    progress = f"{status['round']} of {status['rounds'] or 'a number not yet planned'}"
    if status["seconds_left"]:
        progress += f", about {_format_duration(status['seconds_left'])} left"
    rows.append(["Rounds", progress])
    if status["activity"]:
        rows.append(["Now", status["activity"]])
    if status["best_validation"] is not None:
        best = f"{status['best_validation']:.3f}, in round {status['best_round']}"
        rows.append(["Best validation", best])
    if status["test"] is not None:
        rows.append(["Test", f"{status['test']:.3f}"])
    rows.append(["Privacy", _describe_privacy(status)])
    return rows


def build_site_rows(status: Status) -> list[list[str]]:
    """Return a header row, followed by one row per site."""
    if "study" not in status:
        return [["Site", "State"], *([site, state] for site, state in status["sites"].items())]
    header = ["Site", "State", "Device", "Cases", "Rounds", "Validation"]
    if status["dp"]:
        header.append("Epsilon")
    rows = [[*header, "Down", "Up"]]
    for site, state in status["sites"].items():
        details = status["site_details"][site]
        row = [
            site,
            "working" if details["awaited"] and state == CONNECTED_STATE else state,
            details["device"] or "-",
            "-" if details["training_cases"] is None else str(details["training_cases"]),
            str(details["rounds_trained"]),
            "-" if details["validation"] is None else f"{details['validation']:.3f}",
        ]
        if status["dp"]:
            row.append(format_epsilon(details["epsilon"] or 0))
        rows.append([*row, decimal(details["bytes_down"]), decimal(details["bytes_up"])])
    return rows


def build_event_rows(status: Status) -> list[list[str]]:
    """Return a [time, text] row for each recent event, oldest first."""
    if "study" not in status:
        return []
    return [
        [f"{event['time'][:19].replace('T', ' ')} UTC", event["text"]]
        for event in status["recent_events"]
    ]


def _describe_privacy(status: RunStatus) -> str:
    masking = "masked" if status["masked"] else "not masked"
    dp = status["dp"]
    if not dp:
        return f"{masking}, no differential privacy"
    return f"{masking}, epsilon up to {dp['epsilon']:g} for each {dp['unit']}"


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"
