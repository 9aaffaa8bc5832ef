"""Arrays of other libraries, in everything that takes an array."""

import gc
import subprocess
import sys
import types

import numpy as np
import pytest

import gdsbatch
import recon
from gdsbatch import to_numpy
from gdsbatch.runtime import foreign
from tests.commands import refusal

BYTES = np.random.default_rng(0).integers(0, 256, 50_000, np.uint8)
# A disc of radius 10 on the axis, with an attenuation of 0.05.
SINOGRAM = np.tile(0.1 * np.sqrt(np.maximum(100 - (np.arange(32) - 15.5) ** 2, 0)), (60, 1))
ANGLES = np.arange(60) * 3.0
# About a tenth of a second of a GPU's clock.
CYCLES = 200_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def file(tmp_path):
    BYTES.tofile(tmp_path / "bytes.bin")
    return tmp_path / "bytes.bin"


class OnlyDlpack:
    """An array of a library that we do not know."""

    def __init__(self, values):
        self.values = values
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class Standard(OnlyDlpack):
    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=Standard)


def test_awkward_tensors_give_their_values(torch, device):
    values = np.arange(24.0).reshape(4, 6)
    plain = torch.tensor(values, device=device)
    cases = [
        (plain.clone().requires_grad_() * 2, values * 2),
        (torch.nn.Parameter(plain), values),
        (plain.T[1::2], values.T[1::2]),
        (plain[1].expand(3, 6), values[[1, 1, 1]]),
        (plain.bfloat16(), values.astype("f4")),
        (plain[:2].to(torch.float8_e4m3fn), values[:2].astype("f4")),
        ((plain * 1j).conj(), values * -1j),
        ((plain * 1j).conj().imag, -values),
        (plain > 3, values > 3),
        (plain[2, 3], values[2, 3]),
        (plain[:0], values[:0]),
    ]
    for tensor, expected in cases:
        np.testing.assert_array_equal(to_numpy(tensor), expected, strict=True)


def test_an_adopted_array_shares_the_memory_and_keeps_it_alive(torch, device):
    tensor = torch.zeros(1 << 16, device=device)
    adopted = foreign.adopt(tensor)
    tensor += 7
    del tensor
    gc.collect()
    others = [torch.ones(1 << 16, device=device) for _ in range(4)]
    assert (to_numpy(adopted) == 7).all(), others


def test_what_dlpack_cannot_carry_is_refused(torch):
    for tensor in (torch.eye(3).to_sparse(), torch.empty(3, device="meta")):
        with refusal("cannot use this Tensor"):
            to_numpy(tensor)
    elsewhere = OnlyDlpack(np.eye(3))
    elsewhere.__dlpack_device__ = lambda: (8, 0)
    with refusal("neither in host memory nor on an NVIDIA GPU"):
        to_numpy(elsewhere)


def test_a_reversed_or_read_only_result_becomes_a_tensor(torch):
    values = np.arange(5.0)
    values.flags.writeable = False
    assert foreign.like(values[::-1], torch.zeros(1)).tolist() == [4, 3, 2, 1, 0]
    foreign.like(values, torch.zeros(1)).zero_()
    assert values.sum() == 10


def test_fbp_returns_a_tensor_on_the_same_device(torch, device):
    sinogram, angles = (torch.tensor(each, device=device) for each in (SINOGRAM, ANGLES))
    for given in (sinogram, sinogram.bfloat16(), sinogram.T.contiguous().T):
        image = recon.fbp(given, angles, center=15.5)
        assert (type(image), image.device, image.dtype) == (torch.Tensor, given.device, torch.float)
        assert image[12:20, 12:20].mean().item() == pytest.approx(0.05, rel=0.03)
    assert recon.fbp(sinogram, "0:180", center=15.5, device="cpu").device == sinogram.device
    with pytest.warns(UserWarning, match="none flows back") as warned:
        recon.fbp(sinogram.requires_grad_(), angles, center=15.5)
    assert warned[-1].filename == __file__


def test_fbp_returns_any_librarys_kind_if_it_can():
    expected, backwards = recon.fbp(SINOGRAM, ANGLES, center=15.5), SINOGRAM[:, ::-1]
    backwards.flags.writeable = False
    image = recon.fbp(Standard(backwards), OnlyDlpack(ANGLES), center=15.5)
    assert type(image) is Standard
    np.testing.assert_array_equal(to_numpy(image), expected)
    np.testing.assert_array_equal(recon.fbp(OnlyDlpack(SINOGRAM), ANGLES, center=15.5), expected)


def test_tensors_are_written_and_serve_as_keys(tmp_path, torch, device):
    values = np.arange(60, dtype="f4").reshape(5, 3, 4)
    tensor = torch.tensor(values, device=device, requires_grad=True)
    with gdsbatch.create(tmp_path / "a.npy", tensor.shape, "f4", device=device) as volume:
        volume[torch.tensor([4, 0], device=device)] = tensor[[4, 0]].bfloat16()
        volume[1:4] = tensor.mT.contiguous().mT[1:4]
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), values)
    with gdsbatch.open(tmp_path / "a.npy", device=device) as array:
        for key in (np.array(3), np.array([4, 1, 1]), values[:, 0, 0] > 20):
            got = array[torch.tensor(key, device=device), 1]
            np.testing.assert_array_equal(to_numpy(got), values[key, 1])


def test_read_ranges_takes_tensors_and_fills_the_one_given(file, torch, device):
    offsets, sizes = torch.tensor([[900, 3], [2, 4]], device=device)
    out = torch.zeros(6, dtype=torch.uint8, device=device)
    assert gdsbatch.read_ranges(file, offsets, sizes, out=out) is out
    assert out.tolist() == [*BYTES[900:902], *BYTES[3:7]]
    read_only = OnlyDlpack(np.frombuffer(bytes(6), np.uint8))
    for wrong in (out.repeat(2)[::2], out.bfloat16(), read_only):
        with refusal("writable, contiguous uint8"):
            gdsbatch.read_ranges(file, offsets, sizes, out=wrong)


def test_shared_memory_is_never_a_converted_copy(torch, device):
    tensor = torch.ones(4, dtype=torch.bfloat16, device=device)
    foreign.shared(tensor).fill(0)
    assert tensor.tolist() == [0] * 4


def test_pytorch_is_not_imported_for_other_arrays():
    code = "import sys, gdsbatch.api; gdsbatch.to_numpy([1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_work_on_a_side_stream_of_pytorch_is_waited_for(tmp_path, file, torch):
    """Each tensor is zero until a kernel that is queued behind a long sleep fills it."""

    def late(values):
        source = torch.tensor(values, device="cuda")
        tensor = torch.zeros_like(source)
        torch.cuda.synchronize()
        torch.cuda._sleep(CYCLES)
        tensor.copy_(source)
        assert not torch.cuda.current_stream().query()
        return tensor

    # The first round loads kernels and allocates, which synchronises and would hide a fault.
    for number in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            np.testing.assert_array_equal(to_numpy(late(ANGLES)), ANGLES)
            image = recon.fbp(late(SINOGRAM), "0:180", center=15.5)
            assert image[12:20, 12:20].mean().item() == pytest.approx(0.05, rel=0.03)

            assert gdsbatch.read_ranges(file, late([70, 9]), 1).tolist() == [BYTES[70], BYTES[9]]
            out = late(BYTES[:8])
            gdsbatch.read_ranges(file, [100], 8, out=out)
            assert out.tolist() == BYTES[100:108].tolist()

            with gdsbatch.create(tmp_path / f"{number}.npy", (1, 60, 32), "f8") as volume:
                volume[0] = late(SINOGRAM)
        np.testing.assert_array_equal(np.load(tmp_path / f"{number}.npy")[0], SINOGRAM)


@pytest.mark.gpu
def test_pytorch_waits_for_work_on_a_side_stream_of_cupy(torch):
    import cupy

    ours, theirs = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()

    def delay_ours():
        with torch.cuda.stream(torch.cuda.ExternalStream(ours.ptr)):
            torch.cuda._sleep(CYCLES)

    for number in (1, 2, 3):
        with ours, torch.cuda.stream(theirs):
            tensor, copy = torch.full((64,), number, device="cuda"), cupy.zeros(64, np.int64)
            with foreign.borrowed(tensor) as values:
                delay_ours()
                copy[:] = values
            tensor.zero_()
            delay_ours()
            copy *= 10
            assert foreign.like(copy, tensor).tolist() == [10 * number] * 64
