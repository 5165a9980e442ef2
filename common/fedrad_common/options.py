"""The study options of the built-in networks and strategies."""

from typing import Annotated, Literal

from pydantic import Field

from fedrad_common.settings_file import CaseInsensitive, Section

Weight = Annotated[float, Field(ge=0, le=1e6)]
Scale = Annotated[float, Field(ge=1e-3, le=1e3)]


class ConvolutionOptions(Section):
    """Options of the U-Nets. `width` is the channel count of the first level."""

    width: Annotated[int, Field(ge=1, le=256)] | None = None


class SwinOptions(Section):
    """Options of `swin-unetr`."""

    feature_size: Annotated[int, Field(ge=12, le=192, multiple_of=12)] | None = None
    window_size: Annotated[int, Field(ge=2, le=16)] | None = None


class ResNetOptions(Section):
    """Options of `resnet18`."""

    width: Annotated[int, Field(ge=4, le=256)] | None = None
    cbam: bool = True


class AgaNetOptions(ConvolutionOptions):
    """Options of `aga-net`. Each Boolean enables one component, for ablations."""

    attention: Annotated[Literal["gcam", "cbam", "none"], CaseInsensitive] = "gcam"
    geometry: bool = True
    adaptive_radius: bool = True
    weighted_centre: bool = True
    learned_fusion: bool = True
    multi_scale: bool = True
    ensemble: Annotated[int, Field(ge=1, le=20)] = 5
    samples: Annotated[int, Field(ge=1, le=1000)] = 50  # 1: no dropout


class AdaptiveOptions(Section):
    """Options of `adaptive`. Each Boolean enables one component, for ablations."""

    mu: Weight = 0.00002  # the paper's 0.1 times 0.1 * ||w - shared||^2 would be 0.02
    magnitude: bool = True
    convergence: bool = True
    variance: bool = True


class FedProxOptions(Section):
    """Options of `fedprox`. `mu` weights the proximal term."""

    mu: Annotated[float, Field(ge=0)] = 0.01


class MoonOptions(Section):
    """Options of `moon`. `mu` weights the contrastive loss."""

    mu: Weight = 0.1
    temperature: Scale = 0.5


class HarmoFLOptions(Section):
    """Options of `harmofl`."""

    alpha: Weight = 0.05  # the norm of the gradient ascent step
    window: Annotated[int, Field(ge=0, le=7)] = 0  # frequencies on each side of zero


class PFedMeOptions(Section):
    """Options of `pfedme`."""

    pull: Scale = 3  # the paper's lambda
    inner_steps: Annotated[int, Field(ge=1, le=100)] = 2
    outer_rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    beta: Annotated[float, Field(gt=0, le=4)] = 1


class PFedFSLOptions(Section):
    """Options of `pfedfsl`."""

    peers: Annotated[int, Field(ge=1, le=10)] = 5
    sparsity: Weight = 1e-5


class RflmOptions(Section):
    """Options of `rflm`."""

    mu: Weight = 0.0003
    alpha: Annotated[float, Field(ge=0, le=1)] = 1  # the weight of the graph's model mixture
    graph: Annotated[Literal["learned", "direct", "none"], CaseInsensitive] = "direct"
    temperature: Scale = 0.5
    gan: bool = True
    gan_steps: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    images: Annotated[int, Field(ge=10, le=500)] = 200  # from each generator
    noise: Annotated[float, Field(ge=0, le=1)] = 0.1
