import numpy as np
import pytest
import torch
from scipy import stats

from fedrad_client.training import secure_random
from fedrad_client.training.secure_random import BackgroundRandomBits, add_noise


def test_background_bits_give_the_noise_of_the_reference_formula(monkeypatch):
    monkeypatch.setattr(secure_random, "NOISE_BLOCK_SIZE", 300)
    monkeypatch.setattr(secure_random, "THREAD_BLOCK_SIZE", 70)
    bits = BackgroundRandomBits(1000, pin_memory=False).wait_for_bits()
    assert len(set(bits.tolist())) == 1000
    expected = 5 + 3 * stats.norm.ppf((bits.numpy() % 2**52 + 0.5) / 2**52)
    values = torch.full((1000,), 5.0)
    add_noise(values, 3, bits)
    assert np.allclose(values, expected, atol=1e-5)


def test_noise_from_background_bits_is_gaussian_and_never_repeats():
    noise = torch.zeros(2, 300_000)
    for row in noise:
        add_noise(row, 3, BackgroundRandomBits(len(row), pin_memory=False).wait_for_bits())
    assert stats.kstest(noise[0], stats.norm(scale=3).cdf).pvalue > 1e-9
    assert abs(np.corrcoef(noise.numpy())[0, 1]) < 0.02


def test_a_generator_failure_is_raised_instead_of_returning_uninitialised_bits(monkeypatch):
    def fail(_):
        raise OSError("getrandom failed")

    monkeypatch.setattr(secure_random, "_fill_from_kernel", fail)
    with pytest.raises(OSError, match="getrandom"):
        BackgroundRandomBits(10, pin_memory=False).wait_for_bits()
