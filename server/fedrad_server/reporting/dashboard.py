"""A read-only web page for a run in progress.

It is rendered on the server from the run's files, so it shares its curves with the report and its
tables with `server status`.
"""

import logging
import math
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse
from markupsafe import Markup

from fedrad_common.errors import UserError
from fedrad_common.reporting.page import render_page
from fedrad_common.transport.address import is_loopback
from fedrad_server.reporting import status_tables
from fedrad_server.reporting.curves import plot_training_curves
from fedrad_server.reporting.status import RunStatus, get_run_status
from fedrad_server.run.directory import RunDirectory

log = logging.getLogger("fedrad")

DEFAULT_PORT = 8780
MIN_TOKEN_LENGTH = 16
MAX_CONNECTIONS = 64
REFRESH_INTERVAL_S = 2.0
STATUS_CACHE_TTL_S = 1.0
MAX_PLOT_TIME_FRACTION = 0.05  # the fraction of the time spent on plotting curves
MAX_PLOT_INTERVAL_S = 10

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Frame-Options": "DENY",
}


@dataclass(frozen=True)
class Dashboard:
    """The dashboard's settings.

    Without `token`, it listens only on loopback. Without `port`, it uses `DEFAULT_PORT`, or any
    free port if that is in use. Raises `UserError` for a weak or malformed token.
    """

    port: int | None = None
    token: str | None = None

    def __post_init__(self) -> None:
        if self.token is None:
            return
        characters = self.token.replace("-", "").replace("_", "")
        if len(self.token) < MIN_TOKEN_LENGTH or not re.fullmatch("[A-Za-z0-9]+", characters):
            raise UserError(
                f"The dashboard's token needs at least {MIN_TOKEN_LENGTH} letters, digits, '-' or "
                "'_'. Generate one with: openssl rand -hex 16"
            )

    @contextmanager
    def serve_run(self, run_path: Path) -> Iterator[Callable[[Path], None]]:
        """Serve the page in a thread, and yield a function that switches it to another run."""
        view = _RunView(run_path)
        listener = self._create_listener()
        config = uvicorn.Config(
            _create_web_app(view, self._authorize_request),
            log_config=None,
            access_log=False,  # it would contain the token
            ws="none",
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        port = listener.getsockname()[1]
        address = f"THIS-HOST:{port}/?token=TOKEN" if self.token else f"127.0.0.1:{port}/"
        log.info("Dashboard: http://%s", address)
        try:
            yield view.set_run
            # Allow an open page one more refresh, so that it shows the final state.
            if time.monotonic() - view.last_request_time < 2 * REFRESH_INTERVAL_S:
                time.sleep(REFRESH_INTERVAL_S + 2 * STATUS_CACHE_TTL_S)
        finally:
            server.should_exit = True
            thread.join()
            listener.close()

    def _create_listener(self) -> socket.socket:
        host = "0.0.0.0" if self.token else "127.0.0.1"
        try:
            return socket.create_server((host, self.port or DEFAULT_PORT))
        except OSError as error:
            if not self.port:
                return socket.create_server((host, 0))
            raise UserError(
                f"The dashboard cannot listen on port {self.port} ({error.strerror}). "
                "Pass another `--dashboard-port`."
            ) from None

    def _authorize_request(self, request: Request) -> None:
        if self.token:
            supplied_token = request.query_params.get("token", "")
            if not secrets.compare_digest(supplied_token.encode(), self.token.encode()):
                raise HTTPException(401, "Add ?token=TOKEN to the address.")
        # The Host header is checked to prevent DNS rebinding.
        elif not is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or ""):
            raise HTTPException(403, "Open it as 127.0.0.1 or localhost.")


class _RunView:
    """Caches a run's status and curves for the request handler threads."""

    _run: RunDirectory
    _status: RunStatus

    def __init__(self, run_path: Path) -> None:
        self._lock = threading.RLock()
        self.last_request_time = -math.inf  # of the page
        self.set_run(run_path)

    def set_run(self, run_path: Path) -> None:
        with self._lock:
            self._run_path = run_path
            self._status_time = -math.inf
            self._curves: list[Markup] = []
            self._plotted_round_count = 0
            self._next_plot_time = -math.inf

    def get_status(self) -> RunStatus:
        with self._lock:
            if time.monotonic() - self._status_time > STATUS_CACHE_TTL_S:
                self._run = RunDirectory(self._run_path)
                site_states = dict.fromkeys(self._run.study.sites or (), "not connected")
                self._status = get_run_status(self._run, site_states, is_running=True)
                self._status_time = time.monotonic()
            return self._status

    def render_html(self) -> str:
        with self._lock:
            status = self.get_status()
            run = self._run
            self.last_request_time = time.monotonic()
            self._update_curves(run)
        return render_page(
            "dashboard.html",
            study=run.study,
            status=status,
            summary=[["Run", run.path.resolve().name], *status_tables.build_summary_rows(status)],
            sites=status_tables.build_site_rows(status),
            events=status_tables.build_event_rows(status),
            curves=self._curves,
            refresh_s=REFRESH_INTERVAL_S,
            nonce=secrets.token_hex(16),
        )

    def _update_curves(self, run: RunDirectory) -> None:
        now = time.monotonic()
        round_count = len(run.metrics.rounds)
        if round_count > self._plotted_round_count and (run.finished or now > self._next_plot_time):
            start_cpu_s = time.thread_time()
            self._curves = plot_training_curves(run)
            self._plotted_round_count = round_count
            interval_s = (time.thread_time() - start_cpu_s) / MAX_PLOT_TIME_FRACTION
            self._next_plot_time = now + min(interval_s, MAX_PLOT_INTERVAL_S)


def _create_web_app(view: _RunView, authorize_request: Callable[[Request], None]) -> FastAPI:
    app = FastAPI(dependencies=[Depends(authorize_request)], openapi_url=None)
    app.get("/")(lambda: HTMLResponse(view.render_html(), headers=_HEADERS))
    app.get("/status.json")(lambda: JSONResponse(view.get_status(), headers=_HEADERS))
    return app
