"""The accelerator path: its costs on fake CUDA tensors, its fallbacks, and real CUDA if present."""

import math
import weakref
from collections import Counter

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from layerscope import LayerscopeWarning, summarize, summarize_many
from layerscope.stats import collect, count_many, device, placement, start_summaries
from tests.support.summary_oracle import check

pytestmark = pytest.mark.usefixtures("fresh_state")

SYNCING = {"_local_scalar_dense", "bincount", "nonzero", "masked_select", "equal", "is_nonzero"}


class Meter(TorchDispatchMode):
    """Counts the operations that launch a kernel, the syncs, and the peak of new memory."""

    def __init__(self):
        super().__init__()
        self.launches, self.syncs = Counter(), 0
        self.peak, self._live = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.namespace != "aten" or func.is_view:
            return result
        self.launches[name] += 1
        self.syncs += name in SYNCING or (name == "_to_copy" and args[0].is_cuda and result.is_cpu)
        if name == "histc":  # it syncs to find a range that it is not given
            self.syncs += not args[2] < args[3]
        if isinstance(result, torch.Tensor):
            self._live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.fixture
def fake():
    torch.use_deterministic_algorithms(True)
    with FakeTensorMode(allow_non_fake_inputs=True):
        start_summaries({0: torch.empty(2, device="cuda:0")}, 2)  # the probe is not to be counted
        yield
    torch.use_deterministic_algorithms(False)


def cost(shapes, bins=64, scale="linear", dtype=torch.float32, view=lambda tensor: tensor):
    tensors = [view(torch.empty(shape, dtype=dtype, device="cuda:0")) for shape in shapes]
    with Meter() as meter:
        pending = start_summaries(dict(enumerate(tensors)), bins, scale)
    assert (len(pending.on_devices), pending.on_host, meter.syncs) == (1, [], 0)
    return meter


def test_launches_do_not_follow_the_number_of_tensors(fake):
    few, many = cost([(32, 32), (32,)]), cost([(32, 32), (32,), (7,)] * 200)
    assert many.launches == few.launches
    assert many.launches["histc"] == 1


def test_launches_follow_the_bytes(fake):
    assert cost([3 * device.CHUNK]).launches["histc"] == 3
    assert cost([device.CHUNK // 10] * 30).launches["histc"] == 3
    assert cost([device.CHUNK] + [10] * 100).launches["histc"] == 2


def test_moments_alone_launch_less(fake):
    moments = cost([100], bins=0).launches
    assert moments["histc"] == 0
    assert moments.total() < cost([100]).launches.total()


@pytest.mark.parametrize(
    ("dtype", "scale", "view"),
    [
        (torch.float32, "linear", lambda tensor: tensor),
        (torch.bfloat16, "log", lambda tensor: tensor.t()),
        (torch.float64, "log", lambda tensor: tensor.narrow(1, 1, 4000)),
        (torch.int64, "linear", lambda tensor: tensor),
        (torch.complex64, "log", lambda tensor: tensor),
    ],
)
def test_memory_is_bounded(fake, dtype, scale, view):
    peak = cost([(4096, 4096)], dtype=dtype, scale=scale, view=view).peak
    assert 32 * 2**20 < peak < 200 * 2**20


def test_one_transfer_a_device_for_all_pendings(fake, monkeypatch):
    # Fake tensors have no values to give to NumPy.
    monkeypatch.setattr(torch.Tensor, "numpy", lambda self: device.np.zeros(self.shape))
    tensors = {index: torch.empty(50, device=f"cuda:{index % 2}") for index in range(6)}
    with Meter() as meter:
        collect([start_summaries(tensors, bins) for bins in (0, 8, 64)])
    assert meter.syncs == 2


def test_a_key_on_several_devices_does_not_sync(fake):
    group = [torch.empty(5, device=name) for name in ("cpu", "cuda:0", "cuda:1")]
    with Meter() as meter:
        (result,) = start_summaries({"module": group}, 8).on_devices
    assert (result.table.device, result.table.size(0)) == (torch.device("cuda:0"), 3)
    assert meter.syncs == 0


def failing(monkeypatch, error, when=lambda slots: True):
    calls, histc = [], torch.histc

    def replacement(slots, **options):
        calls.append(slots.numel())
        if when(slots):
            raise error
        return histc(slots, **options)

    monkeypatch.setattr(torch, "histc", replacement)
    return calls


def test_a_device_without_histc_is_probed_once_and_warned_about_once(
    cpu_as_accelerator, monkeypatch
):
    calls = failing(monkeypatch, NotImplementedError("no histc here"))
    values = torch.randn(100)
    with pytest.warns(LayerscopeWarning, match="copied to the CPU.*no histc here") as caught:
        first, second = summarize(values), summarize(values)
    check(first, values, 64)
    check(second, values, 64)
    assert count_many({0: values}, {0: first}, 64)[0].tolist() == first.counts.tolist()
    assert (len(caught), len(calls)) == (1, 1)


def test_out_of_memory_falls_back_for_that_call_only(cpu_as_accelerator, monkeypatch):
    failing(monkeypatch, torch.cuda.OutOfMemoryError("full"), lambda slots: slots.numel() > 50)
    values = torch.randn(100)
    with pytest.warns(LayerscopeWarning, match="OutOfMemoryError: full") as caught:
        found = [summarize(values), summarize(values)]
    assert len(caught) == 1
    for summary in found:
        check(summary, values, 64)
    assert start_summaries({0: values[:10]}, 8).on_devices


def test_out_of_memory_in_the_probe_is_not_remembered(cpu_as_accelerator, monkeypatch):
    calls = failing(monkeypatch, torch.cuda.OutOfMemoryError("full"), lambda _: len(calls) == 1)
    with pytest.warns(LayerscopeWarning, match="full"):
        assert not start_summaries({0: torch.ones(3)}, 8).on_devices
    assert start_summaries({0: torch.ones(3)}, 8).on_devices


def test_collect_needs_no_memory_on_the_device(cpu_as_accelerator, monkeypatch):
    values = torch.randn(100)
    pendings = [start_summaries({0: values}, 8) for _ in range(2)]

    def full(*args):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(device, "_joined", full)
    check(collect(pendings)[1][0], values, 8)


def test_mps_uses_the_cpu(monkeypatch):
    monkeypatch.setattr(placement, "accelerator_of", lambda pieces: torch.device("mps"))
    values = torch.randn(100)
    with pytest.warns(LayerscopeWarning, match="tensors on mps are copied to the CPU"):
        check(summarize(values), values, 64)


@pytest.mark.cuda
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("scale", ["linear", "log"])
def test_cuda_is_exact_and_does_not_sync(deterministic, scale):
    base = torch.randn(device.CHUNK + 1000, device="cuda")
    base[:3] = torch.tensor([math.nan, math.inf, 0])
    dtypes = [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.bool]
    mapping = {dtype: base[3:999].to(dtype) for dtype in [*dtypes, torch.float8_e5m2, torch.int8]}
    mapping |= {"large": base, "strided": base[:999:2], "mixed": [base[:9], torch.ones(3)]}
    torch.use_deterministic_algorithms(deterministic)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = start_summaries(mapping, 64, scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.use_deterministic_algorithms(False)
    assert not pending.on_host
    for key, summary in collect([pending])[0].items():
        check(summary, mapping[key], 64, scale)


@pytest.mark.cuda
def test_cuda_work_on_a_side_stream_is_waited_for():
    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.randn(4 * device.CHUNK, device="cuda")
        pending = start_summaries({0: values}, 64)
    check(collect([pending])[0][0], values, 64)


@pytest.mark.cuda
def test_cuda_memory_for_a_gigabyte():
    values = torch.randn(2**28, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert summarize_many({0: values})[0].counts.sum() == 2**28
    assert torch.cuda.max_memory_allocated() - before < 256 * 2**20
