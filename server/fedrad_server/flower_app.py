"""The Flower `ServerApp` for an unmodified SuperLink.

The run config keys `study` and `out` are absolute paths on the SuperLink's machine.
"""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedrad_common.config.study import Study
from fedrad_common.errors import UserError
from fedrad_common.transport.flower import forward_logs_to_flower
from fedrad_server.app import create_flower_transport
from fedrad_server.run.directory import RunDirectory
from fedrad_server.workflows.launch import check_deployable, complete_run
from fedrad_server.workflows.training import run_training

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run or resume the study that the run config names, and write its report."""
    forward_logs_to_flower()
    study_path = Path(str(context.run_config["study"]))
    output_directory = Path(str(context.run_config["out"]))
    if not (study_path.is_absolute() and output_directory.is_absolute()):
        raise UserError(
            f"`study` ({study_path}) and `out` ({output_directory}) must be absolute paths on the "
            "SuperLink's machine."
        )
    study = Study.load(study_path)
    check_deployable(study)
    if study.validation_only:
        raise UserError("`validation_only` requires fedrad's own server. Remove it from the study.")
    if not study.sites:
        raise UserError(
            f"List the sites under `sites` in {study_path}: a SuperLink has no invitations."
        )
    run = RunDirectory.open_or_create(output_directory, study.with_sites(sorted(study.sites)))
    complete_run(run, lambda: run_training(create_flower_transport(grid, run), run), None)
