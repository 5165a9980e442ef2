"""The error with which a site rejects a request."""

from fedrad_common.errors import UserError
from fedrad_common.protocol.messages import RejectionCode


class RequestRejectedError(UserError):
    """Only `code` is sent to the server. `details` may name cases, and stays in the site's log."""

    def __init__(self, code: RejectionCode, details: str) -> None:
        super().__init__(details)
        self.code = code
