"""The status of a server, read from its files, so that it is also available after a crash."""

from pathlib import Path
from statistics import median
from typing import Literal, NotRequired, TypedDict, final

from fedrad_common.storage import is_directory_locked
from fedrad_server.membership.server_directory import Member, ServerDirectory
from fedrad_server.run.directory import RunDirectory
from fedrad_server.run.events import Event

RECENT_EVENT_COUNT = 12
ESTIMATE_ROUND_COUNT = 10  # the recent rounds from which the remaining time is estimated

RunPhase = Literal["running", "finished", "failed", "interrupted"]


class SiteDetails(TypedDict):
    """One site's progress in a run."""

    device: str | None
    training_cases: int | None
    rounds_trained: int
    validation: float | None  # the score in the latest round
    epsilon: float | None
    bytes_down: int
    bytes_up: int
    awaited: bool  # the server is waiting for this site


class RecentEvent(TypedDict):
    """The time and text of an `Event`."""

    time: str
    text: str


@final
class IdleStatus(TypedDict):
    """The status of a server without a run."""

    address: str
    state: Literal["idle"]
    sites: dict[str, str]


@final
class RunStatus(TypedDict):
    """The status of a run, as in `server status --json` and the dashboard's `status.json`."""

    address: NotRequired[str]
    state: RunPhase
    study: str
    run: str
    evaluation: bool
    round: int  # the number of finished rounds
    rounds: int | None  # None until it is planned
    seconds_left: int | None
    activity: str | None
    best_round: int | None
    best_validation: float | None
    test: float | None
    masked: bool
    dp: dict[str, object] | None  # the study's `privacy.dp`
    sites: dict[str, str]  # each site's state
    site_details: dict[str, SiteDetails]
    latest_event: str | None
    recent_events: list[RecentEvent]


Status = IdleStatus | RunStatus


def get_server_status(server_path: Path) -> Status:
    """Return the status of the server's most recent run, or `IdleStatus` if there is none."""
    server_directory = ServerDirectory(server_path)
    members = server_directory.load_members()
    site_states = {site: _get_membership_state(member) for site, member in members.items()}
    run_path = server_directory.settings.run
    if not run_path or not run_path.exists():
        return IdleStatus(address=server_directory.address, state="idle", sites=site_states)
    is_running = is_directory_locked(server_path)
    status = get_run_status(RunDirectory(run_path), site_states, is_running=is_running)
    status["address"] = server_directory.address
    return status


def get_run_status(
    run: RunDirectory, default_site_states: dict[str, str], *, is_running: bool
) -> RunStatus:
    """Return the status of `run`. A site has its default state until an event changes it."""
    study, metrics = run.study, run.metrics
    events = run.events.read_events()
    phase = _get_phase(run, events, is_running=is_running)
    activity = run.load_activity() if phase == "running" else None
    awaited_sites = activity.waiting if activity else []
    site_states = _replay_site_states(events if is_running else [], default_site_states)
    round_count = run.plan.rounds if run.plan else study.rounds
    return RunStatus(
        state=phase,
        study=study.name,
        run=str(run.path),
        evaluation=bool(run.record.evaluation),
        round=len(metrics.rounds),
        rounds=round_count,
        seconds_left=_estimate_seconds_left(run, round_count) if activity else None,
        activity=activity.text if activity else None,
        best_round=metrics.best_round or None,
        best_validation=study.get_score(metrics.best.validation.pooled) if metrics.rounds else None,
        test=study.get_score(metrics.test.pooled) if metrics.test else None,
        masked=metrics.privacy.secure_aggregation if metrics.rounds else study.is_masked,
        dp=study.privacy.dp.model_dump(exclude_none=True) if study.privacy.dp else None,
        sites=site_states,
        site_details={
            site: _get_site_details(run, site, is_awaited=site in awaited_sites)
            for site in site_states
        },
        latest_event=events[-1]["text"] if events else None,
        recent_events=[
            RecentEvent(time=event["time"], text=event["text"])
            for event in events[-RECENT_EVENT_COUNT:]
        ],
    )


def _get_phase(run: RunDirectory, events: list[Event], *, is_running: bool) -> RunPhase:
    if run.finished:
        return "finished"
    if is_running:
        return "running"
    return "failed" if events and events[-1]["event"] == "failed" else "interrupted"


def _estimate_seconds_left(run: RunDirectory, round_count: int | None) -> int | None:
    rounds = run.metrics.rounds
    if not (rounds and round_count):
        return None
    seconds_per_round = median(result.seconds for result in rounds[-ESTIMATE_ROUND_COUNT:])
    return round(seconds_per_round * (round_count - len(rounds)))


def _replay_site_states(events: list[Event], default_states: dict[str, str]) -> dict[str, str]:
    states = dict(default_states)
    for event in events:
        if event["event"] == "site" and states.get(event["site"]) != "revoked":
            states[event["site"]] = event["state"]
        elif event["event"] == "started":
            states = dict(default_states)
    return states


def _get_site_details(run: RunDirectory, site: str, *, is_awaited: bool) -> SiteDetails:
    rounds = run.metrics.rounds
    metadata = run.record.sites.get(site)
    expenditure = run.metrics.privacy.sites.get(site)
    traffic = run.metrics.traffic.get(site)
    return SiteDetails(
        device=metadata.device_name if metadata else None,
        training_cases=metadata.cases["train"] if metadata else None,
        rounds_trained=sum(site in result.trained for result in rounds),
        validation=run.study.get_score(rounds[-1].validation.sites.get(site)) if rounds else None,
        epsilon=expenditure.epsilon if expenditure else None,
        bytes_down=traffic.down if traffic else 0,
        bytes_up=traffic.up if traffic else 0,
        awaited=is_awaited,
    )


def _get_membership_state(member: Member) -> str:
    if member.revoked:
        return "revoked"
    return "enrolled" if member.certificate_pem else "invited"
