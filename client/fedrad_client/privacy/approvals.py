"""The studies that a site's operator has approved."""

from typing import ClassVar

from fedrad_common.storage import Migrations, VersionedModel, add_fields


class Approvals(VersionedModel):
    """The file `approvals.json`."""

    private = True
    migrations: ClassVar[Migrations] = {1: add_fields(validation_only=False)}

    version: int = 2
    studies: list[str] = []  # noqa: RUF012
    validation_only: bool = False  # from the latest invitation
    next_study: bool = False  # the invitation named no study, so it approves the first to start
