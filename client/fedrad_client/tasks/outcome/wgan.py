"""A Wasserstein GAN with gradient penalty, for images with values between -1 and 1."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

LATENT_SIZE = 100
BATCH_SIZE = 16
CRITIC_STEP_COUNT = 5
PENALTY_WEIGHT = 10
ADAM_BETAS = (0.5, 0.999)
MAX_INITIAL_SIDE = 7


def _plan_levels(side: int, width: int) -> tuple[int, list[int]]:
    """Return the side of the generator's first feature map, and its widths from coarse to fine."""
    widths: list[int] = []
    while side > MAX_INITIAL_SIDE and side % 2 == 0:
        side //= 2
        widths.insert(0, width * 2 ** len(widths))
    return side, widths


def build_generator(channels: int, side: int, width: int) -> nn.Module:
    """Build a network from (batch, LATENT_SIZE) to images (batch, channels, side, side)."""
    initial_side, widths = _plan_levels(side, width)
    layers = [
        nn.Linear(LATENT_SIZE, widths[0] * initial_side**2),
        nn.Unflatten(1, (widths[0], initial_side, initial_side)),
    ]
    for inputs, outputs in pairwise([*widths, channels]):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def build_critic(channels: int, side: int, width: int) -> nn.Module:
    """Build the critic, without the paper's instance norm, which hides brightness and contrast."""
    final_side, widths = _plan_levels(side, width)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([channels, *widths[::-1]]):
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[0] * final_side**2, 1))


def compute_critic_loss(critic: nn.Module, real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    """Return the Wasserstein loss plus the gradient penalty at random interpolations."""
    interpolated = real.lerp(fake, torch.rand_like(real[:, :1, :1, :1])).requires_grad_()
    (gradients,) = torch.autograd.grad(critic(interpolated).sum(), interpolated, create_graph=True)
    fake_scores, real_scores = critic(torch.cat([fake, real])).chunk(2)
    distance = fake_scores.mean() - real_scores.mean()
    return distance + PENALTY_WEIGHT * (gradients.flatten(1).norm(dim=1) - 1).square().mean()


def generate_images(
    real: torch.Tensor, count: int, *, width: int, step_count: int, on_step: Callable[[], None]
) -> torch.Tensor:
    """Train a GAN on `real` (image, channel, x, y), and return `count` generated images."""
    shape = real.shape[1], real.shape[2], width
    generator = build_generator(*shape).to(real.device)
    critic = build_critic(*shape).to(real.device)
    # The paper's 1e-4 needs tens of thousands of steps.
    learning_rate = min(max(1 / step_count, 1e-4), 4e-3)
    generator_optimizer, critic_optimizer = (
        torch.optim.Adam(network.parameters(), learning_rate, ADAM_BETAS, fused=True)
        for network in (generator, critic)
    )

    def sample_images(image_count: int) -> torch.Tensor:
        return generator(torch.randn(image_count, LATENT_SIZE, device=real.device))

    for _ in range(step_count):
        with torch.no_grad():
            fake_batches = sample_images(CRITIC_STEP_COUNT * BATCH_SIZE).split(BATCH_SIZE)
        for fake_batch in fake_batches:
            critic_optimizer.zero_grad()
            real_batch = real[torch.randint(len(real), (BATCH_SIZE,))]
            compute_critic_loss(critic, real_batch, fake_batch).backward()
            critic_optimizer.step()
        generator_optimizer.zero_grad()
        (-critic(sample_images(BATCH_SIZE)).mean()).backward(inputs=list(generator.parameters()))
        generator_optimizer.step()
        on_step()
    with torch.no_grad():
        return sample_images(count)
