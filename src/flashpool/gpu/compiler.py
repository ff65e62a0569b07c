"""Turns a kernel's template into a Triton function, and that into a binary."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.experimental import gluon
from triton.experimental.gluon._runtime import GluonASTSource

from flashpool.gpu.dialect import names_for
from flashpool.gpu.machine import TritonMachine
from flashpool.kernels.base import OPERANDS, Kernel
from flashpool.trace import Formula


class Traced(NamedTuple):
    function: Callable[..., None]
    parameters: list[Formula]


def trace(template: Kernel, names: Mapping[str, Any]) -> Traced:
    machine = TritonMachine(template.threads, template.wide)
    template.trace(machine)
    source = machine.source(template.name)
    # Triton reads a function's source through `inspect`, which looks in `linecache`.
    filename = f"<flashpool {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"__name__": __name__, **names}
    exec(compile(source, filename, "exec"), scope)
    return Traced(scope[template.name], machine.parameters)


def compile_kernel(template: Kernel, target: GPUTarget) -> tuple[CompiledKernel, Traced]:
    warps = max(template.threads.block // target.warp_size, 1)
    traced = trace(template, names_for(warps, target.warp_size))
    function = gluon.jit(traced.function)
    integer = "i64" if template.wide else "i32"
    signature = {name: "i64" if name in OPERANDS else integer for name in function.arg_names}
    options = {"num_warps": warps, "debug": True, "sanitize_overflow": False}  # keeps assertions
    options["enable_fp_fusion"] = True  # Triton 3.9 warns that its default will change
    return triton.compile(GluonASTSource(function, signature), target, options), traced
