"""What kernels have in common: a frozen description, of which part is known only at run time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from typing import Any, NamedTuple

from flashpool.trace import Machine, Number

# Every kernel takes these four addresses, in this order; those it does not use may be 0.
# "input" is the forward's input for a backward that needs it, or else indices.
OPERANDS = ("source", "target", "saved", "input")


class Runtime(int):
    """An integer in a kernel's description that is passed to the kernel, not compiled into it."""


@dataclass(frozen=True)
class Slot:
    """Where a `Runtime` stood."""

    number: int


class Threads(NamedTuple):
    """How a GPU's threads share the work items. A CPU needs only the defaults."""

    block: int = 128  # threads in a program
    depth: int = 1  # work items (or stacks) per thread, with their loads in flight together
    group: int = 1  # threads that share a work item
    spacing: int = 1  # between a group's threads; those in between take the next items
    stack: int = 1  # work items per thread that differ only in their plane, and share its geometry


@dataclass(frozen=True)
class Kernel(ABC):
    threads: Threads = field(default=Threads(), kw_only=True)
    wide: bool = field(default=False, kw_only=True)  # whether positions need 64 bits

    @property
    def name(self) -> str:
        return f"flashpool_{type(self).__name__.lower()}"

    def settings(self) -> str:
        """Its small fields, for people to read."""
        fields = (
            {**vars(self), **self.threads._asdict()} if self.threads != Threads() else vars(self)
        )
        shown = ("periods", "lanes", "width", "span", "unroll", "stretch", *Threads._fields)
        return ", ".join(f"{name}={fields[name]}" for name in shown if name in fields)

    @abstractmethod
    def cost(self) -> int:
        """About how many elements it moves."""

    @abstractmethod
    def extents(self) -> list[Number]:
        """The shape of the grid of work items."""

    @abstractmethod
    def work(self, machine: Machine, item: list[Number]) -> None:
        """Traces what a thread does for one work item."""

    def begin(self, machine: Machine) -> None:  # noqa: B027
        """Traces what a thread does before its first work item."""

    def template(self) -> tuple[Kernel, list[int]]:
        """What decides the machine code, and the integers that are left for run time."""
        integers: list[int] = []

        def take(leaf: Any) -> Any:
            if not isinstance(leaf, Runtime):
                return leaf
            integers.append(int(leaf))
            return Slot(len(integers) - 1)

        return _map_leaves(take, self), integers

    def trace(self, machine: Machine) -> None:
        """Records a template on a machine."""
        kernel = _map_leaves(lambda x: machine.runtime(x.number) if type(x) is Slot else x, self)
        kernel.begin(machine)
        for item in machine.grid(kernel.extents()):
            kernel.work(machine, item)


def _map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is tuple:
        return tuple([_map_leaves(change, branch) for branch in tree])
    if is_dataclass(tree) and not isinstance(tree, (Slot, type)):
        return type(tree)(**{name: _map_leaves(change, x) for name, x in vars(tree).items()})
    return change(tree)
