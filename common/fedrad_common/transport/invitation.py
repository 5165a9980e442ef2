"""The invitation file that a coordinator sends to a hospital."""

from typing import Annotated, ClassVar

from pydantic import AwareDatetime, Field

from fedrad_common.settings_file import Name
from fedrad_common.storage import Migrations, VersionedModel, add_fields


class Invitation(VersionedModel):
    """The server's address and authority, with single-use credentials for enrolment."""

    private = True
    migrations: ClassVar[Migrations] = {1: add_fields(validation_only=False)}

    version: int = 2
    site: Name
    address: Annotated[str, Field(pattern=r"^[\w.:\[\]%-]+:\d{1,5}$")]
    studies: list[Name]  # empty: the first study that the site is asked to join
    validation_only: bool = False
    expires: AwareDatetime
    authority_pem: str
    # The server accepts these credentials only for one enrolment.
    certificate_pem: str
    key_pem: str
