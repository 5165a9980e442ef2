"""The disclosures and network wrappers that the built-in `StrategyEntry` objects name."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fedrad_common.disclosure import Disclosure, declare_generated_images

if TYPE_CHECKING:
    from torch import nn

    from fedrad_common.config.study import Study
    from fedrad_common.planning.plan import Plan


def list_adaptive_disclosures(study: Study) -> Iterator[Disclosure]:
    """Yield the loss moments, which the variance weighting needs and DP disables."""
    if study.strategy.options["variance"] and not study.privacy.dp:
        yield Disclosure("Also sent with the model update: the training loss and its square.")


def list_pfedfsl_disclosures(study: Study) -> Iterator[Disclosure]:
    """Yield the peer scores, from which the server computes the mixing weights."""
    yield Disclosure("Also sent each round: how well other sites' models fit the training cases.")


def list_rflm_disclosures(study: Study) -> Iterator[Disclosure]:
    """Yield the generated images, unless the option `gan` is false."""
    if study.strategy.options["gan"]:
        yield declare_generated_images(
            study.strategy.name,
            "Sent once: small images from generators that were trained on the site's lesions, one "
            "for each class. Near copies of real images are filtered out, which is no guarantee.",
        )


def wrap_harmofl_network(network: nn.Module, plan: Plan, *, window: int, **_: Any) -> nn.Module:
    """Add amplitude normalisation of `window` frequencies on each side of zero, on every axis."""
    from fedrad_common.networks.amplitude import add_amplitude_normalization  # imports torch

    axis_count = len(plan.network.shape.strides[0])
    add_amplitude_normalization(network, [plan.scan_channels, *[2 * window + 1] * axis_count])
    return network
