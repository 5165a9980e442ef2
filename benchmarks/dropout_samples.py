"""Fifty dropout samples that share their convolutions, against fifty full passes.

Both sides have the same weights and draw the same dropout, so their samples must be equal.
"""

import copy
import timeit
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Comparison
from fedrad_client.training.device import Device
from fedrad_common.networks.nodule import aga_net
from fedrad_common.networks.shape import NetworkShape

SHAPE = NetworkShape(
    1, 2, [8, 16, 32, 64], [[1, 1, 1], [2, 2, 1], *[[2, 2, 2]] * 2], [[3, 3, 1], *[[3, 3, 3]] * 3]
)


@torch.no_grad()
def run_comparisons(scratch: Path, data_directory: Path | None) -> Iterator[Comparison]:
    """Yield the milliseconds of both sides, for the whole network and for MUQ-Net alone."""
    torch.manual_seed(0)
    network = Device.from_name("cpu").prepare_network(aga_net(SHAPE)).eval()
    network.get_parameter("outliner.out.bias").zero_()  # so that the predicted mask is not empty
    image, spacing_mm = torch.rand(1, 1, 32, 32, 16), torch.ones(1, 3)
    member_inputs = network.create_member_inputs(
        image, network.outliner(image, spacing_mm), spacing_mm
    )
    single_sample_networks = [copy.deepcopy(network) for _ in network.members[0].dropout_masks]
    for sample_index, single_sample_network in enumerate(single_sample_networks):
        for member in single_sample_network.members:
            member.dropout_masks = member.dropout_masks[[sample_index]]

    def run_both_stages(model: torch.nn.Module) -> torch.Tensor:
        return model(image, spacing_mm).log_odds

    def run_second_stage(model: torch.nn.Module) -> torch.Tensor:
        return torch.stack([member(*member_inputs)[..., 0] for member in model.members], dim=1)

    for peer, compute in (
        ("50 full passes", run_both_stages),
        ("50 of MUQ-Net alone", run_second_stage),
    ):
        sides = (
            lambda compute=compute: compute(network),
            lambda compute=compute: torch.cat([*map(compute, single_sample_networks)], 2),
        )
        torch.testing.assert_close(sides[0](), sides[1](), atol=1e-4, rtol=0)
        ours, theirs = (1000 * min(timeit.repeat(side, number=1, repeat=5)) for side in sides)
        yield Comparison("50 dropout samples", peer, ours, theirs, "ms")
