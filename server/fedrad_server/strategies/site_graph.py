"""RFLM's site graph: distances between models, adjacency and mixing weights."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.distance import pdist, squareform

from fedrad_common.models.directory import Weights

EMBEDDING_SIZE = 40
TANH_GAIN = 3.0
LEARNER_STEP_COUNT = 20
LEARNING_RATE = 0.004
MAX_NEIGHBOR_COUNT = 30


def compute_behavior_distances(log_odds: Sequence[np.ndarray]) -> np.ndarray:
    """Return the Wasserstein distances between the models' log-odds, averaged over generators.

    Each array of `log_odds` has shape (model, image) and belongs to one generator. Over the pooled
    images, two models with opposite predictions would have similar distributions. The result has
    shape (model, model).
    """
    distances = [pdist(np.sort(values), "cityblock") / values.shape[1] for values in log_odds]
    return squareform(np.mean(distances, axis=0))


def compute_weight_distances(models: Sequence[Weights]) -> np.ndarray:
    """Return the Euclidean distances between the models' floating-point arrays, (model, model)."""
    names = [name for name, array in models[0].items() if array.dtype.kind == "f"]
    squares = [pdist([model[name].ravel() for model in models], "sqeuclidean") for name in names]
    return squareform(np.sqrt(np.sum(squares, axis=0)))


def compute_similarities(distances: np.ndarray, temperature: float) -> np.ndarray:
    """Convert `distances`, of shape (site, site), to similarities whose rows sum to 1.

    A site is as similar to itself as to its nearest peer, because training noise alone separates
    any two models.
    """
    is_off_diagonal = ~np.eye(len(distances), dtype=bool)
    scale = np.median(distances[is_off_diagonal]) if is_off_diagonal.any() else 0
    if not scale:
        return np.full(distances.shape, 1 / len(distances))
    nearest = np.where(is_off_diagonal, distances, np.inf).min(axis=1, keepdims=True)
    similarities = np.exp(-np.maximum(distances - nearest, 0) / (temperature * scale))
    return similarities / similarities.sum(axis=1, keepdims=True)


def learn_adjacency(
    target: np.ndarray, sites: Sequence[str], state: Weights
) -> tuple[np.ndarray, Weights]:
    """Train the graph learner toward `target`, of shape (site, site), starting from `state`.

    Returns the learner's adjacency, whose rows sum to 1, and its new state.
    """

    def create_parameter(name: str, *shape: int) -> torch.Tensor:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        initial_value = rng.normal(0, 1 / EMBEDDING_SIZE, shape)
        return torch.tensor(state.get(name, initial_value), requires_grad=True)

    roles = ("from", "to")
    parameters = {role: create_parameter(role, EMBEDDING_SIZE, EMBEDDING_SIZE) for role in roles}
    for role in roles:
        for site in sites:
            parameters[f"{role}/{site}"] = create_parameter(f"{role}/{site}", EMBEDDING_SIZE)

    def embed_sites(role: str) -> torch.Tensor:
        embeddings = torch.stack([parameters[f"{role}/{site}"] for site in sites])
        return torch.tanh(TANH_GAIN * embeddings @ parameters[role])

    def compute_adjacency() -> torch.Tensor:
        return (embed_sites("from") @ embed_sites("to").T).softmax(dim=1)

    optimizer = torch.optim.Adam(parameters.values(), LEARNING_RATE)
    for _ in range(LEARNER_STEP_COUNT):
        optimizer.zero_grad()
        cross_entropy = (-torch.from_numpy(target) * compute_adjacency().log()).sum()
        cross_entropy.backward()
        optimizer.step()
    new_state = {name: parameter.detach().numpy() for name, parameter in parameters.items()}
    return compute_adjacency().detach().numpy(), new_state


def compute_mixing_matrix(
    adjacency: np.ndarray, case_counts: Sequence[int], alpha: float
) -> np.ndarray:
    """Return one propagation step over each site's nearest neighbours, (site, site).

    Neighbours are also weighted by `case_counts`, so a uniform `adjacency` gives FedAvg's weights.
    `alpha` is the weight of the neighbourhood, and `1 - alpha` that of the site's own model.
    """
    cutoffs = np.sort(adjacency)[:, -min(MAX_NEIGHBOR_COUNT, len(adjacency)), None]
    weights = np.where(adjacency >= cutoffs, adjacency, 0) * case_counts
    return alpha * weights / weights.sum(axis=1, keepdims=True) + (1 - alpha) * np.eye(len(weights))


def mix_models(models: Sequence[Weights], mixing_weights: Sequence[float]) -> Weights:
    """Return the weighted sum of `models`. Integer buffers are those of the first model."""
    mixture = dict(models[0])
    for name, array in models[0].items():
        if array.dtype.kind == "f":
            pairs = zip(mixing_weights, models, strict=True)
            mixture[name] = np.asarray(sum(float(weight) * model[name] for weight, model in pairs))
    return mixture
