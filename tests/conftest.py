import importlib.util
import os
from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import HealthCheck, settings

from flashpool import backend as backends
from flashpool import repeats
from flashpool.cpu.backend import CpuBackend
from flashpool.cpu.host import Host

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

HOST = Host.detect()


class WithMasks(Host):
    """The rules and the IR for AVX-512, which LLVM then lowers to what this processor has."""

    has_mask_registers = True


OLDER_X86 = {
    "avx2": Host(HOST.triple, "haswell", frozenset({"avx", "avx2", "f16c", "fma"})),
    "sse2": Host(HOST.triple, "x86-64", frozenset({"sse2"})),
}
OTHER_HOSTS = {name: host for name, host in OLDER_X86.items() if host.features < HOST.features}
if not HOST.has_mask_registers:
    OTHER_HOSTS.pop("avx2", None)
    OTHER_HOSTS["masks"] = WithMasks(HOST.triple, HOST.name, HOST.features)
BACKENDS = ["cpu"]
if importlib.util.find_spec("triton"):
    BACKENDS.append("interpreter")
if torch.cuda.is_available():
    BACKENDS.append("cuda")
EVERY_BACKEND = BACKENDS + list(OTHER_HOSTS)
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


@dataclass
class Target:
    """A back end under test, and the kernels that it has launched."""

    name: str
    device: str
    launched: list = field(default_factory=list)


def build(name):
    if name == "interpreter":
        from interpreter import InterpreterBackend

        return InterpreterBackend()
    if name == "cuda":
        from flashpool.gpu.backend import GpuBackend

        return GpuBackend(torch.device("cuda", 0))
    return CpuBackend(OTHER_HOSTS.get(name))


def watch(backend, target):
    """Fills fresh tensors with poison, so that an unwritten element shows, and logs launches."""
    allocate, prepare = backend.allocate, backend.prepare

    def poisoned(shape, strides, dtype):
        tensor = allocate(shape, strides, dtype)
        return tensor.fill_(float("nan") if dtype.is_floating_point else 101)

    def logged(kernel):
        launch = prepare(kernel)
        return lambda *operands: (target.launched.append(kernel), launch(*operands))

    backend.allocate, backend.prepare = poisoned, logged


def install(name, monkeypatch):
    target, backend = Target(name, "cuda" if name == "cuda" else "cpu"), build(name)
    watch(backend, target)
    original = backends.backend_for
    monkeypatch.setattr(
        backends, "backend_for", lambda d: backend if d.type == target.device else original(d)
    )
    repeats.forget_schedules()
    yield target
    repeats.forget_schedules()


@pytest.fixture(params=BACKENDS)
def target(request, monkeypatch):
    yield from install(request.param, monkeypatch)


@pytest.fixture(params=EVERY_BACKEND)
def any_target(request, monkeypatch):
    """Also this processor with the instructions of older ones, and the rules of newer ones."""
    yield from install(request.param, monkeypatch)


@pytest.fixture(params=[name for name in BACKENDS if name != "interpreter"])
def hardware(request, monkeypatch):
    yield from install(request.param, monkeypatch)


@pytest.fixture
def cpu(monkeypatch):
    yield from install("cpu", monkeypatch)
