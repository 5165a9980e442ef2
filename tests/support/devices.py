"""Devices for tests that compare numbers exactly."""

from fedrad_client.training.device import Device

FLOAT32 = Device.from_name("cpu", mixed_precision=False)
