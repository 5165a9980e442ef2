import copy

import pytest
import torch
from monai.losses import DiceLoss
from torch import nn

from fedrad_client.training.avx2_convolution import Avx2Convolution
from fedrad_client.training.cpu_layers import MIN_BFLOAT16_SIDE
from fedrad_client.training.device import Device
from fedrad_common.models.directory import build_network
from tests.support import scans
from tests.support.devices import FLOAT32
from tests.support.plans import create_profile, create_test_plan

# Emulated on a processor without BF16, where Device.from_name would select float32.
BFLOAT16 = Device(torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("name", ["dynunet", "unet", "attention-unet", "swin-unetr"])
def test_outputs_and_gradients_are_independent_of_cpu_layers_and_batch_size(name):
    torch.manual_seed(0)
    plan = create_test_plan(create_profile((20, 20, 8), (1, 1, 3)), network=name)
    original = build_network(scans.create_study(), plan)
    adapted = FLOAT32.prepare_network(copy.deepcopy(original))
    images = torch.randn(2, 1, *plan.patch_size)
    assert torch.allclose(adapted(images[:1]), original(images)[:1], atol=1e-3)
    target = images[:1].expand(-1, 3, -1, -1, -1) > 0
    gradients = []
    for network in (adapted, original):
        DiceLoss(softmax=True)(network(images[:1]), target).backward()
        gradients.append(torch.cat([each.grad.flatten() for each in network.parameters()]))
    actual, expected = gradients
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("size", [(2, 4, 2), (2, 7, 5), (4, 4, 1), (4, 1, 3), (3, 3, 3), (5, 7, 4)])
@pytest.mark.parametrize("stride", [1, 2])
def test_bfloat16_convolutions_match_float32_on_thin_maps(size, stride):
    torch.manual_seed(0)
    image, results = torch.randn(1, 96, *size), []
    layers = nn.Sequential(nn.Conv3d(96, 96, 3, stride, 1), nn.ConvTranspose3d(96, 32, 3, 1, 1))
    for device in (FLOAT32, BFLOAT16):
        network = device.prepare_network(copy.deepcopy(layers))
        with device.autocast():
            features = network[0](image)
            output = network[1](features).float()
        uses_bfloat16 = device is BFLOAT16 and min(size) >= MIN_BFLOAT16_SIDE
        assert features.dtype == (torch.bfloat16 if uses_bfloat16 else torch.float32)
        output.square().sum().backward()
        results.append([output, *(layer.weight.grad for layer in network)])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("channels", [(1, 4), (5, 1), (6, 7)])
def test_the_avx2_convolution_matches_torch_in_float64(channels):
    torch.manual_seed(0)
    image = torch.randn(1, channels[0], 3, 6, 5).contiguous(memory_format=torch.channels_last_3d)
    inputs = [image, torch.randn(*channels[::-1], 3, 3, 3), torch.randn(channels[1])]
    float64_inputs = [each.double().requires_grad_() for each in inputs]
    output = Avx2Convolution.apply(*(each.requires_grad_() for each in inputs))
    reference, gradient = torch.conv3d(*float64_inputs, padding=1), torch.randn(output.shape)
    actual = [output, *torch.autograd.grad(output, inputs, gradient)]
    expected = [reference, *torch.autograd.grad(reference, float64_inputs, gradient.double())]
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert torch.allclose(actual_tensor.double(), expected_tensor, atol=1e-4)
