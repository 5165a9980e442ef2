"""Errors that a user can fix. The command line prints them without a traceback."""

import errno
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class UserError(Exception):
    """An error whose message states the location, the value found and the fix."""


@dataclass(frozen=True)
class ValidationIssue:
    """One problem in an input. `cause` is a clause, and `remedy` a full sentence."""

    location: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}. {self.remedy}"


class ValidationIssuesError(UserError):
    """All issues of one input, so that the user can fix them in one pass."""

    def __init__(self, subject: str, issues: Iterable[ValidationIssue]) -> None:
        self.issues = list(issues)
        lines = "".join(f"\n  - {issue}" for issue in self.issues)
        super().__init__(f"{subject} has {format_count(len(self.issues), 'problem')}:{lines}")


class InvalidInputError(UserError):
    """An issue without a location, which the caller adds: a file reader does not know the case."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")
        self.cause, self.remedy = cause, remedy

    def to_issue(self, location: str) -> ValidationIssue:
        """Return this error as an issue at `location`."""
        return ValidationIssue(location, self.cause, self.remedy)


def format_os_error(error: OSError) -> str:
    """Return a message with the path, the cause and the fix of `error`."""
    prefix = f"{error.filename}: " if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "Stored files are intact: free disk space, and run the same command again."
    else:
        remedy = "Check the path, its permissions and the free space."
    return f"{prefix}{error.strerror or error}. {remedy}"


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or regular plural of `noun`, such as `2 sites`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def suggest_alternative(value: str, valid_values: Iterable[str]) -> str:
    """Return a sentence with the closest valid value, or with all of them if none is close."""
    valid_values = sorted(valid_values)
    matches = get_close_matches(value.lower(), valid_values, n=1)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    return f"Use one of: {', '.join(valid_values)}." if valid_values else "Remove it."
