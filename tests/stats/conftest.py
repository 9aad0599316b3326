import pytest
import torch

from layerscope.stats import device, host, kernels, placement, strips, summaries


@pytest.fixture
def fresh_state(monkeypatch):
    """Forget which devices were probed and which warnings were given."""
    monkeypatch.setattr(summaries, "ACCELERATORS", placement.Accelerators())
    monkeypatch.setattr(host, "KERNELS", kernels.Kernels())


@pytest.fixture
def cpu_as_accelerator(monkeypatch, fresh_state):
    """Send CPU tensors through the code for accelerators."""
    monkeypatch.setattr(
        placement, "accelerator_of", lambda pieces: torch.device("cpu") if pieces else None
    )


@pytest.fixture(params=["numba", "plain", "device"])
def path(request, monkeypatch, fresh_state):
    """Each of the three ways to reduce a tensor."""
    monkeypatch.setenv("LAYERSCOPE_FAST", "1" if request.param == "numba" else "0")
    if request.param == "numba":
        pytest.importorskip("numba")
    if request.param == "device":
        request.getfixturevalue("cpu_as_accelerator")
    return request.param


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Make small tensors take the routes of large ones."""
    monkeypatch.setattr(host, "BLOCK", 16)
    monkeypatch.setattr(host, "_SMALL", 4)
    monkeypatch.setattr(strips, "STRIP", 8)
    monkeypatch.setattr(device, "CHUNK", 64)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
