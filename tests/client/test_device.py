"""Device selection, with a mocked CUDA runtime."""

from types import SimpleNamespace

import pytest
import torch

from fedrad import UserError
from fedrad_client.training import device as device_module
from fedrad_client.training.device import Device

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update it."
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nSearch for it."


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine with one working GPU. Tests change its attributes."""
    machine = SimpleNamespace(
        gpu_count=1, has_cuda_build=True, init_error=None, kernel_error=None, capability=(9, 0)
    )
    machine.device_file = tmp_path / "nvidia0"
    machine.device_file.touch()

    def raise_if_set(message):
        if message:
            raise RuntimeError(message)
        return torch.zeros(1)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(device_module, "DEVICE_FILE_DIRECTORY", tmp_path)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: machine.has_cuda_build)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: raise_if_set(machine.kernel_error))
    monkeypatch.setattr(torch.cuda, "init", lambda: raise_if_set(machine.init_error))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: machine.gpu_count)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: machine.capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    return machine


@pytest.mark.parametrize(
    ("capability", "dtype"), [((9, 0), torch.bfloat16), ((7, 5), torch.float16)]
)
def test_auto_selects_a_working_gpu_and_its_native_dtype(machine, capability, dtype):
    machine.capability = capability
    assert Device.from_name("auto") == Device(torch.device("cuda"), dtype)


@pytest.mark.parametrize("name", ["auto", "cuda"])
@pytest.mark.parametrize("gpu_count", [1, 0], ids=["NVML works", "NVML fails"])
def test_an_outdated_driver_is_named(machine, name, gpu_count):
    machine.init_error, machine.gpu_count = OLD_DRIVER, gpu_count
    with pytest.raises(UserError, match=r"too old \(found version 12020\).*--device cpu"):
        Device.from_name(name)
    assert not Device.from_name("cpu").is_gpu


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_an_architecture_without_kernels_is_named(machine, name):
    machine.kernel_error, machine.capability = NO_KERNEL, (7, 0)
    with pytest.raises(UserError, match=r"Tesla V100 is sm_70, .* only for sm_75, sm_80"):
        Device.from_name(name)


def test_another_kernel_failure_is_quoted(machine):
    machine.kernel_error = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
    with pytest.raises(UserError, match="busy or unavailable"):
        Device.from_name("auto")


def test_auto_selects_the_cpu_without_a_visible_gpu(machine, monkeypatch, caplog):
    machine.gpu_count = 0
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert not Device.from_name("auto").is_gpu
    machine.device_file.unlink()
    assert not Device.from_name("auto").is_gpu
    assert not caplog.text


def test_a_cpu_build_of_torch_beside_a_gpu_is_reported(machine, caplog):
    machine.gpu_count, machine.has_cuda_build = 0, False
    assert not Device.from_name("auto").is_gpu
    assert "built without CUDA" in caplog.text
    with pytest.raises(UserError, match="built without CUDA"):
        Device.from_name("cuda")


def test_an_index_beyond_the_gpu_count_is_rejected(machine):
    with pytest.raises(UserError, match="cuda:1 is unusable: the GPU count is 1"):
        Device.from_name("cuda:1")


@pytest.mark.parametrize("name", ["cuda:63", "gpu"])
def test_a_device_that_does_not_exist_is_rejected(name):
    with pytest.raises(UserError, match=name):
        Device.from_name(name)
