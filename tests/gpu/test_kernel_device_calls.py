"""What `CupyDevice` asks of CuPy. A mock stands in for CuPy, so this does not show that a GPU obeys."""

import sys
from unittest.mock import MagicMock

import pytest

from feedline.transforms.cuda import cupy_device
from feedline.transforms.cuda.cupy_device import CupyDevice
from feedline.transforms.cuda.device import DeviceMemoryError

MIB = 1 << 20


@pytest.fixture
def cuda(monkeypatch):
    cupy = MagicMock()
    cupy.cuda.runtime.CUDARuntimeError = RuntimeError
    cupy.cuda.MemoryPool.return_value.total_bytes.return_value = 0
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cupy_device, "NvImageCodec", MagicMock())
    return cupy.cuda


def test_no_other_gpu_is_ever_made_current(cuda):
    device = CupyDevice(1)
    device.allocate(8)
    device.synchronize_all()
    assert {call.args for call in cuda.runtime.setDevice.call_args_list} == {(1,)}
    assert not cuda.Device.called, "leaving it makes the earlier device current, with a context of its own"


def test_user_code_is_within_the_limit_but_not_on_the_side_stream(cuda):
    device, entered = CupyDevice(0, MIB), cuda.Stream.return_value.__enter__
    with device.for_user_code():
        cuda.using_allocator.assert_called_once_with(cuda.MemoryPool.return_value.malloc)
        assert not entered.called
    with device.current():
        assert entered.called


@pytest.mark.parametrize(("limit", "kept"), [(160 * MIB, 10 * MIB), (8192 * MIB, 256 * MIB)])
def test_the_decoder_keeps_memory_between_batches_within_the_limit(cuda, limit, kept):
    def left_for_cupy():
        return cuda.MemoryPool.return_value.set_limit.call_args.kwargs["size"]

    device = CupyDevice(0, limit)
    assert left_for_cupy() == limit
    device.open_decoder(1)
    assert cuda.runtime.memPoolSetAttribute.call_args.args[2] == kept
    with device.set_aside(3 * kept):
        assert left_for_cupy() == limit - 3 * kept
    with pytest.raises(DeviceMemoryError), device.set_aside(limit):
        pass
    assert left_for_cupy() == limit - kept
