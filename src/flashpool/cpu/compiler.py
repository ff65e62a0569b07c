"""Turns a kernel's template into machine code in this process."""

from __future__ import annotations

import os
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import llvmlite.binding as llvm

from flashpool.cpu.host import Host
from flashpool.cpu.machine import LlvmMachine
from flashpool.kernels.base import Kernel
from flashpool.trace import Formula

CACHED_KERNELS = 1024

_lock = llvm.ffi.lib._lock._lock  # llvmlite's own, which its finalisers take too
_names = count()
# A child must not inherit LLVM in the middle of another thread's compilation.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Compiled(NamedTuple):
    address: int
    parameters: list[Formula]
    library: llvm.ResourceTracker  # the code lives as long as this does


@cache
def _toolchain(host: Host) -> tuple[llvm.TargetMachine, llvm.LLJIT]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ",".join(f"+{feature}" for feature in sorted(host.features))
    target = llvm.Target.from_triple(host.triple).create_target_machine(
        host.name, features, opt=2, reloc="pic", codemodel="small"
    )
    # The older linker places code and constants apart, and aborts if that is over 2 GB.
    return target, llvm.create_lljit_compiler(use_jit_link=True)


def optimised(template: Kernel, host: Host) -> tuple[llvm.ModuleRef, LlvmMachine]:
    machine = LlvmMachine(host, template.wide)
    template.trace(machine)
    module = llvm.parse_assembly(machine.finish(), llvm.create_context())
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels come vectorised and unrolled.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(_toolchain(host)[0], options)
    builder.getModulePassManager().run(module, builder)
    return module, machine


@lru_cache(CACHED_KERNELS)
def compile_kernel(template: Kernel, host: Host) -> Compiled:
    with _lock:
        target, jit = _toolchain(host)
        module, machine = optimised(template, host)
        library = llvm.JITLibraryBuilder().add_object_img(target.emit_object(module))
        linked = library.add_current_process().export_symbol("kernel").link(jit, f"k{next(_names)}")
        return Compiled(linked["kernel"], machine.parameters, linked)
