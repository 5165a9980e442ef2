"""Declarations of the data that a task or a strategy sends from a site."""

from dataclasses import dataclass
from typing import Literal

PolicyKey = Literal["allow_single_models", "allow_generated_images"]


@dataclass(frozen=True)
class Disclosure:
    """Data that leaves a site in addition to the model update and the score sums.

    The privacy statement prints it, and the site policy enforces it.
    """

    description: str  # full sentences, for the privacy statement
    policy_key: PolicyKey | None = None  # must be true under `policy` in site.yaml
    policy_reason: str = ""  # a clause, for the rejection if that key is false
    applies_to_evaluation: bool = False  # True: also sent when a finished model is evaluated


def declare_generated_images(strategy_name: str, description: str) -> Disclosure:
    """Return the disclosure that lets a site answer the server's request for generated images."""
    reason = f"the strategy '{strategy_name}' sends generated images"
    return Disclosure(description, "allow_generated_images", reason)
