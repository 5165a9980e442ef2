"""Name prefixes of the arrays that a strategy sends along with a network's weights."""

from collections.abc import Mapping

SUMMED_PREFIX = "summed/"  # returned in the site's update, and masked and averaged with it
GIVEN_PREFIX = "given/"  # sent only from the server to the site
CLASSIFIER_PREFIX = f"{GIVEN_PREFIX}classifier/"  # of a model that is sent for evaluation
LOSS_MOMENTS_KEY = f"{SUMMED_PREFIX}loss_moments"  # a site's loss and its square


def add_prefix[T](prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Return `arrays` with `prefix` prepended to every name."""
    return {prefix + name: array for name, array in arrays.items()}


def select_by_prefix[T](prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """Return the arrays whose names start with `prefix`, with the prefix removed."""
    return {name[len(prefix) :]: array for name, array in arrays.items() if name.startswith(prefix)}


def select_network_weights[T](arrays: Mapping[str, T]) -> dict[str, T]:
    """Return the network's own weights, without the arrays that a strategy added."""
    prefixes = (SUMMED_PREFIX, GIVEN_PREFIX)
    return {name: array for name, array in arrays.items() if not name.startswith(prefixes)}
