"""A server or a stub site in a new process, with the imports of a real one."""

import sys
from pathlib import Path

directory, role = Path(sys.argv[1]), sys.argv[2]
if role == "server":
    from fedrad_common.transport.address import find_free_port
    from fedrad_server.reporting.dashboard import Dashboard
    from fedrad_server.run.directory import RunDirectory
    from fedrad_server.workflows.launch import start_server

    run_directory = directory / "run"
    start_server(
        directory / "server",
        RunDirectory(run_directory).study,
        run_directory,
        Dashboard(find_free_port()),
    )
else:
    import monai  # noqa: F401

    from fedrad_client.site.app import create_app
    from fedrad_client.site.start import start_site
    from tests.support.stub_site import StubTrainingHandler

    app = create_app(StubTrainingHandler)
    start_site(
        directory / f"{role}.invite", directory / "data", directory / role, once=True, app=app
    )
