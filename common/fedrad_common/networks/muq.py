"""MUQ-Net, AGA-Net's second stage: malignancy classification with uncertainty.

Dropout is applied only after pooling, so all samples of a member share its convolutions.
"""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

VIEW_COUNT = 2  # the masked image and the mask
DILATIONS = (1, 2, 4, 8)
STRIDE = 2
DROPOUT_PROBABILITY = 0.3
CLASSIFIER_HIDDEN_SIZE = 128
VARIANCE_HIDDEN_SIZE = 64
LOG_VARIANCE_BOUNDS = (-4.0, 0.0)
TYPICAL_RADIUS_MM = 4.0
LOG_RADIUS_SCALE = 0.15


class MultiScaleEncoder(nn.Module):
    """Dilated convolutions and their fusion, each averaged over the nodule's mask."""

    def __init__(self, width: int, *, multi_scale: bool) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Conv3d(VIEW_COUNT, width, 3, STRIDE, padding=dilation, dilation=dilation)
            for dilation in (DILATIONS if multi_scale else [1] * len(DILATIONS))
        )
        self.fusion = nn.Linear(4 * width, 4 * width)
        self.feature_count = 8 * width

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        mask = views[:, -1:, ::STRIDE, ::STRIDE, ::STRIDE].flatten(2)
        weights = mask / (mask.sum(2, keepdim=True) + 1)
        scales = torch.cat([branch(views).flatten(2).mT for branch in self.branches], dim=2).relu()
        return torch.cat([weights @ scales, weights @ self.fusion(scales).relu()], dim=2)[:, 0]


class EnsembleMember(nn.Module):
    """One classifier of the ensemble. `trunk` maps the views to `feature_count` features.

    In evaluation mode it applies `sample_count` fixed dropout masks, so it is deterministic.
    """

    def __init__(self, trunk: nn.Module, feature_count: int, sample_count: int, seed: int) -> None:
        super().__init__()
        self.trunk = trunk
        self._dropout = DROPOUT_PROBABILITY if sample_count > 1 else 0.0
        self._widths = [feature_count, CLASSIFIER_HIDDEN_SIZE]
        self.hidden = nn.Linear(feature_count + 1, CLASSIFIER_HIDDEN_SIZE)
        self.head = nn.Linear(CLASSIFIER_HIDDEN_SIZE + 1, 1)
        self.variance = nn.Sequential(
            nn.Linear(feature_count + 1, VARIANCE_HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(VARIANCE_HIDDEN_SIZE, 1),
        )
        # NumPy guarantees that the legacy generator's stream is the same in every release.
        masks = np.random.RandomState(seed).rand(sample_count, sum(self._widths)) >= self._dropout
        self.dropout_masks = nn.Buffer(
            torch.tensor(masks / (1 - self._dropout)).float(), persistent=False
        )

    def forward(self, views: torch.Tensor, radius_mm: torch.Tensor) -> torch.Tensor:
        """Return (batch, sample, 2): the log-odds and the log of the expected squared error."""
        masks = self.dropout_masks[None]
        if self.training:
            masks = functional.dropout(masks.new_ones(len(views), 1, masks.shape[2]), self._dropout)
        feature_masks, hidden_masks = masks.split(self._widths, dim=2)
        features = self.trunk(views).float()[:, None] * feature_masks
        size = ((radius_mm + 0.5).log() - math.log(TYPICAL_RADIUS_MM)) / LOG_RADIUS_SCALE
        size = size.view(-1, 1, 1).expand(-1, features.shape[1], 1)
        with torch.autocast(views.device.type, enabled=False):
            features = torch.cat([features, size], dim=2)
            hidden = self.hidden(features).relu() * hidden_masks
            log_odds = self.head(torch.cat([hidden, size], dim=2))
            low, high = LOG_VARIANCE_BOUNDS
            log_variance = low + (high - low) * self.variance(features).sigmoid()
        return torch.cat([log_odds, log_variance], dim=2)
