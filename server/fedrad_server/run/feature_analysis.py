"""`features.json`: RFLM's common features, which the sites' models share, and adaptive ones."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import BaseModel
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from fedrad_common.statistics.feature_selection import MAX_FEATURES, rank_features
from fedrad_common.storage import VersionedModel

FEATURES_PER_SITE = 5
MAX_SITES_SHOWN = 12

FeatureKind = Literal["common", "adaptive"]


class FeatureSet(BaseModel):
    """The selected features of one kind, compared within one class."""

    kind: FeatureKind
    target: int  # the class
    kernels: dict[str, list[int]]  # kernel indices, by site
    correlations: list[list[float]]  # between all of `kernels`, in their order
    distance: float  # the mean RMS difference between standardised features of different sites


class FeatureAnalysis(VersionedModel):
    """The content of `features.json`."""

    sets: list[FeatureSet]


def analyze_features(features: Mapping[str, np.ndarray], classes: np.ndarray) -> FeatureAnalysis:
    """Select the common and adaptive features of the first `MAX_SITES_SHOWN` sites.

    Each site's `features` have shape (image, kernel) and come from the same images. `classes` has
    the class of each image, 0 or 1.
    """
    sites = list(features)[:MAX_SITES_SHOWN]
    kernels_by_site = {site: rank_features(features[site], classes, MAX_FEATURES) for site in sites}
    kernels = np.concatenate(list(kernels_by_site.values()))
    site_indices = np.repeat(np.arange(len(sites)), list(map(len, kernels_by_site.values())))
    values = np.hstack([features[site][:, kernels_by_site[site]] for site in sites])
    feature_sets = []
    for target in (0, 1):
        class_values = values[classes == target].astype(float)
        deviations = np.maximum(class_values.std(axis=0), 1e-12)
        standardized = (class_values - class_values.mean(axis=0)) / deviations
        correlations = standardized.T @ standardized / len(standardized)
        for kind, selected in _select_features(correlations, site_indices).items():
            selected_sites = site_indices[selected]
            is_between_sites = selected_sites[:, None] != selected_sites
            vectors = standardized.T[selected]
            distances = cdist(vectors, vectors)[is_between_sites] / np.sqrt(len(standardized))
            feature_sets.append(
                FeatureSet(
                    kind=kind,
                    target=target,
                    kernels={
                        site: kernels[selected][selected_sites == index].tolist()
                        for index, site in enumerate(sites)
                    },
                    correlations=correlations[np.ix_(selected, selected)].round(3).tolist(),
                    distance=round(float(distances.mean()), 3) if distances.size else 0,
                )
            )
    return FeatureAnalysis(sets=feature_sets)


def _select_features(
    correlations: np.ndarray, site_indices: np.ndarray
) -> dict[FeatureKind, list[int]]:
    common, adaptive = [], []
    for site_index in np.unique(site_indices):
        indices = np.flatnonzero(site_indices == site_index)
        between_sites = correlations[indices][:, site_indices != site_index].sum(axis=1)
        within_site = correlations[np.ix_(indices, indices)].sum(axis=1)
        common += indices[np.argsort(-between_sites)[:FEATURES_PER_SITE]].tolist()
        penalty = 2 * rankdata(between_sites) + rankdata(-within_site)
        adaptive += indices[np.argsort(penalty, kind="stable")[:FEATURES_PER_SITE]].tolist()
    return {"common": common, "adaptive": adaptive}
