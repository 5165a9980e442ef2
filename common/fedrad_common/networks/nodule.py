"""The nodule task's networks: a segmentation stage followed by a malignancy classifier.

Every network for the task is a `TwoStage`. A baseline replaces one of AGA-Net's two stages.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from monai.networks import nets
from torch import nn
from torch.nn import functional

from fedrad_common.networks.cbam import AttentionOutput, Cbam
from fedrad_common.networks.gcam import (
    Gcam,
    Sphere,
    build_3d_gates,
    build_nodule_head,
    compute_equivalent_radius_mm,
)
from fedrad_common.networks.muq import VIEW_COUNT, EnsembleMember, MultiScaleEncoder
from fedrad_common.networks.shape import NetworkShape

ENSEMBLE_SIZE = 5
DROPOUT_SAMPLE_COUNT = 50
BASELINE_FEATURE_COUNT = 128
BASELINE_MIN_SIDE = 32
# AGA-Net's initial weights of the segmentation, classification and uncertainty losses.
LOSS_WEIGHTS = (1.0, 0.8, 0.3)


class SegmentationOutput(NamedTuple):
    """The output of the first stage."""

    logits: torch.Tensor  # (batch, 1, x, y, z)
    auxiliary_logits: Sequence[torch.Tensor] = ()  # of each decoder level, for deep supervision
    attention: torch.Tensor | None = None


class NoduleOutput(NamedTuple):
    """The output of both stages."""

    segmentation: SegmentationOutput
    log_odds: torch.Tensor  # (batch, member, sample)
    log_variance: torch.Tensor  # (batch, member, sample)


def compute_risks(output: NoduleOutput) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the uncalibrated risk and its aleatoric and epistemic standard deviations.

    Each has shape (batch,). The risk is the mean over all dropout samples, the aleatoric deviation
    comes from the heteroscedastic head, and the epistemic deviation is that of the samples.
    """
    probabilities = output.log_odds.sigmoid().flatten(1)
    aleatoric = output.log_variance.exp().mean((1, 2)).sqrt()
    epistemic = (probabilities - probabilities.mean(1, keepdim=True)).square().mean(1).sqrt()
    return probabilities.mean(1), aleatoric, epistemic


def _build_convolution(
    in_channels: int, out_channels: int, kernel: Any, stride: Any = 1
) -> nn.Conv3d:
    padding: Any = [side // 2 for side in kernel]
    layer = nn.Conv3d(in_channels, out_channels, kernel, stride, padding)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def _build_block(
    in_channels: int, out_channels: int, kernel: Any, stride: Any = 1
) -> nn.Sequential:
    # No normalisation: batch norm would mix patients, and instance norm would discard the HU scale.
    return nn.Sequential(
        _build_convolution(in_channels, out_channels, kernel, stride),
        nn.ReLU(inplace=True),
        _build_convolution(out_channels, out_channels, kernel),
        nn.ReLU(inplace=True),
    )


def _compute_center_proximity(image: torch.Tensor) -> torch.Tensor:
    """Return a channel that peaks at the window's centre, where the target nodule is."""
    x, y, z = (torch.linspace(-1, 1, side, device=image.device) ** 2 for side in image.shape[2:])
    return (1 - 2 * (x[:, None, None] + y[:, None] + z).sqrt()).expand_as(image)


class NoduleUNet(nn.Module):
    """AGA-Net's first stage: a U-Net with `attention` (gcam, cbam or none) in its decoder."""

    def __init__(self, shape: NetworkShape, attention: str = "gcam", **gcam_options: bool) -> None:
        super().__init__()
        widths = shape.widths
        self.has_sphere = attention == "gcam" and gcam_options.get("geometry", True)
        in_channels = [shape.in_channels + 1, *widths[:-1]]
        self.down = nn.ModuleList(
            map(_build_block, in_channels, widths, shape.kernels, shape.strides, strict=True)
        )
        strides: Any = shape.strides[1:]
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose3d(coarse_width, width, stride, stride, bias=False)
            for (width, coarse_width), stride in zip(pairwise(widths), strides, strict=True)
        )
        self.up = nn.ModuleList(
            _build_block(2 * width, width, kernel)
            for width, kernel in zip(widths[:-1], shape.kernels[:-1], strict=True)
        )
        self.attention = nn.ModuleList(
            Gcam(width, **gcam_options) if attention == "gcam" else Cbam(*build_3d_gates(width))
            for width in (widths[:-1] if attention != "none" else ())
        )
        self.out = build_nodule_head(widths[0])
        # Windows keep the scan's own spacing, so every level gets an embedding of it.
        self.spacing = nn.ModuleList(nn.Linear(3, width) for width in widths)
        self._total_strides = nn.Buffer(torch.tensor(shape.strides).cumprod(0), persistent=False)

    def forward(
        self, image: torch.Tensor, spacing_mm: torch.Tensor, sphere: Sphere | None = None
    ) -> SegmentationOutput:
        levels = [torch.cat([image - 1, _compute_center_proximity(image)], dim=1)]
        for block, embedding in zip(self.down, self.spacing, strict=True):
            assert isinstance(block, nn.Sequential)
            features = block[0](levels[-1]) + embedding(spacing_mm.log())[..., None, None, None]
            levels.append(block[1:](features.contiguous(memory_format=torch.channels_last_3d)))
        output = AttentionOutput(levels.pop())
        auxiliary_logits = []
        for level in reversed(range(len(self.up))):
            features = torch.cat([levels.pop(), self.enlarge[level](output.features)], dim=1)
            output = self._apply_attention(level, self.up[level](features), spacing_mm, sphere)
            if output.auxiliary_logits is not None:
                auxiliary_logits.append(output.auxiliary_logits)
        logits = self.out(output.features).float()
        return SegmentationOutput(logits, auxiliary_logits, output.spatial_attention)

    def _apply_attention(
        self, level: int, features: torch.Tensor, spacing_mm: torch.Tensor, sphere: Sphere | None
    ) -> AttentionOutput:
        if not self.attention:
            return AttentionOutput(features)
        module = self.attention[level]
        if isinstance(module, Gcam):
            return module(features, spacing_mm * self._total_strides[level], sphere)
        return module(features)


class _BaselineSegmenter(nn.Module):
    """Adapts a two-class segmentation network to the first stage's interface."""

    has_sphere = False

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: torch.Tensor, spacing_mm: torch.Tensor) -> SegmentationOutput:
        background, nodule = self.network(image).float().split(1, dim=1)
        return SegmentationOutput(nodule - background)


class TwoStage(nn.Module):
    """A segmenter and an ensemble of classifiers, which train on its predicted masks."""

    def __init__(self, segmenter: nn.Module, members: Sequence[EnsembleMember]) -> None:
        super().__init__()
        self.outliner = segmenter  # the attribute name is a key of stored weights
        self.members = nn.ModuleList(members)

    def forward(self, image: torch.Tensor, spacing_mm: torch.Tensor) -> NoduleOutput:
        """Run both stages. `image` is (batch, 1, x, y, z), air at 0; `spacing_mm` is (batch, 3)."""
        return self.classify_nodule(image, self.outliner(image, spacing_mm), spacing_mm)

    def classify_nodule(
        self, image: torch.Tensor, segmentation: SegmentationOutput, spacing_mm: torch.Tensor
    ) -> NoduleOutput:
        """Run the second stage on the output of the first."""
        inputs = self.create_member_inputs(image, segmentation, spacing_mm)
        outputs = torch.stack([member(*inputs) for member in self.members], dim=1)
        return NoduleOutput(segmentation, outputs[..., 0], outputs[..., 1])

    @staticmethod
    def create_member_inputs(
        image: torch.Tensor, segmentation: SegmentationOutput, spacing_mm: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the views (batch, 2, x, y, z) and the predicted mask's equivalent radius in mm."""
        mask = (segmentation.logits > 0).float()
        views = torch.cat([image * mask, mask], dim=1)
        views = views.contiguous(memory_format=torch.channels_last_3d)
        return views, compute_equivalent_radius_mm(mask, spacing_mm)


def _build_muq_net(
    shape: NetworkShape,
    ensemble: int = ENSEMBLE_SIZE,
    samples: int = DROPOUT_SAMPLE_COUNT,
    multi_scale: bool = True,
) -> list[EnsembleMember]:
    members = []
    for seed in range(ensemble):
        encoder = MultiScaleEncoder(shape.widths[0], multi_scale=multi_scale)
        members.append(EnsembleMember(encoder, encoder.feature_count, samples, seed))
    return members


def aga_net(shape: NetworkShape, width: int | None = None, **options: Any) -> TwoStage:
    """Build AGA-Net. The planner has already applied `width` to `shape`."""
    muq_keys = {"ensemble", "samples", "multi_scale"} & options.keys()
    muq_options = {key: options.pop(key) for key in muq_keys}
    return TwoStage(NoduleUNet(shape, **options), _build_muq_net(shape, **muq_options))


def build_two_stage(
    baseline: nn.Module, stage: Literal["outline", "malignancy"], shape: NetworkShape
) -> TwoStage:
    """Build AGA-Net with `baseline` in place of the given `stage`."""
    if stage == "outline":
        return TwoStage(_BaselineSegmenter(baseline), _build_muq_net(shape))
    segmenter = NoduleUNet(shape)
    member = EnsembleMember(baseline, BASELINE_FEATURE_COUNT, DROPOUT_SAMPLE_COUNT, 0)
    return TwoStage(segmenter, [member])


def resnet50(shape: NetworkShape) -> nn.Module:
    """Build a 3D ResNet-50 as the trunk of the second stage."""
    return _convert_to_trunk(
        nets.resnet50(
            n_input_channels=VIEW_COUNT, conv1_t_stride=2, num_classes=BASELINE_FEATURE_COUNT
        )
    )


def densenet121(shape: NetworkShape) -> nn.Module:
    """Build a 3D DenseNet-121 as the trunk of the second stage."""
    return _convert_to_trunk(nets.DenseNet121(3, VIEW_COUNT, BASELINE_FEATURE_COUNT))


def efficientnet_b3(shape: NetworkShape) -> nn.Module:
    """Build a 3D EfficientNet-B3 as the trunk of the second stage."""
    return _convert_to_trunk(
        nets.EfficientNetBN(
            "efficientnet-b3",
            pretrained=False,
            spatial_dims=3,
            in_channels=VIEW_COUNT,
            num_classes=BASELINE_FEATURE_COUNT,
        )
    )


class _TrunkInput(nn.Module):
    """Upsamples the views, which a baseline halves five times, and shifts their values.

    An all-zero input would overflow the baseline's gradients.
    """

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        size = [max(side, BASELINE_MIN_SIDE) for side in views.shape[2:]]
        return functional.interpolate(views - 0.5, size)


def _convert_to_trunk(network: nn.Module) -> nn.Module:
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.BatchNorm3d):  # batch statistics would mix patients
            channels = layer.num_features
            network.set_submodule(name, nn.GroupNorm(math.gcd(channels, 4), channels))
    return nn.Sequential(_TrunkInput(), network)
