"""Records a kernel as the source of a Triton function.

Every value is a `[block, width]` tensor with one row per thread, or a scalar where all threads
agree. The names that the source finds beside `tl` are those of `dialect`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from math import inf, isinf, prod
from typing import Any

import torch

from flashpool.kernels.base import OPERANDS, Threads
from flashpool.trace import (
    Machine,
    Number,
    Pointer,
    Value,
    ceil_div,
    ceil_power,
    every,
    maximum,
    minimum,
    unravel,
    weave,
    where,
    within,
)

ACCESS_BYTES = 16  # the widest load or store
SECTOR_BYTES = 32
WARP = 32
PAIRED = torch.float16, torch.bfloat16  # one instruction compares two of these

_NAME = re.compile(r"\bv\d+")
_SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "floordiv": "({}.to({unsigned}) // {}.to({unsigned})).to({dtype})",
    "and": "{} & {}",
    "or": "{} | {}",
    # At most one of the two holds. With | for ==, LLVM would make two selects of each one.
    "outlasts": "({0} > {1}) == ({2} != {2})",
    "xor": "{} ^ {}",
    "not": "~{}",
    "shl": "{} << {}",
    "shr": "{} >> {}",
    "funnel": "(({1}.to(tl.int64) << 32 | {0}.to(tl.uint32).to(tl.int64)) >> {2}).to({dtype})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "within": "{}.to({unsigned}) < {}.to({unsigned})",
    "max": "maximum({}, {}, NAN_WINS)",
    "min": "minimum({}, {}, NAN_WINS)",
    "maxnum": "maximum({}, {}, NAN_LOSES)",
    "minnum": "minimum({}, {}, NAN_LOSES)",
    "select": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "reciprocal": "1.0 / {}",
    "sqrt": "tl.sqrt({})",
    "exp2": "tl.exp2({})",
    "log2": "tl.log2({})",
    "cast": "{}.to({dtype})",
    "view": "{}.to({dtype}, bitcast=True)",
    "offset": "{} + {}",
    "pointer": "{}.to(tl.pointer_type({dtype}))",
    "weave": "convert(tl.reshape(tl.join({}, {}), [{block}, {width}]), ROWS)",
    "split": "tl.split(tl.reshape({}, [{block}, {width}, 2]))",
    "mulshift": "(tl.umulhi(({} * 2).to(tl.uint32), {}.to(tl.uint32)) >> {}.to(tl.uint32))"
    ".to({dtype})",
}


def _spelled(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _padded(items: Sequence[Any]) -> list[Any]:
    return [*items, *[items[0]] * (ceil_power(len(items)) - len(items))]


def _broadcast(expression: str, like: str) -> str:
    return f"tl.broadcast({expression}, {like})[0]"


def stacked(extents: Sequence[Number], stack: int) -> list[Number]:
    return [ceil_div(extents[0], stack), *extents[1:]]


class TritonMachine(Machine):
    needs_alignment = True

    def __init__(self, threads: Threads, wide: bool) -> None:
        super().__init__(wide)
        self.index, self.threads = self.lane_index, threads
        self._lines: list[str] = []
        self._stores: list[str] = []
        self._indent = 1
        self._live: Number = True
        self._by_thread: set[str] = set()  # the names of tensors, as opposed to scalars
        self._thread = self._value(f"arange(0, {threads.block}, DOWN)[:, None]", torch.int32)
        self._program = self._value("tl.program_id(0)", torch.int32).to(self.index)

    def source(self, name: str) -> str:
        """The function's text. Parameters that it does not use are dropped."""
        # Stores come last: Triton cannot move a load above a store that might overlap it.
        body = "\n".join([*self._lines, *(f"    {line}" for line in self._stores)])
        used = sorted(set(map(int, re.findall(r"\bn(\d+)\b", body))))
        self.parameters = [self.parameters[n] for n in used]
        names = [*OPERANDS, *(f"n{n}" for n in used)]
        return f"def {name}({', '.join(names)}):\n{body}\n"

    def emit(self, op: str, dtype: torch.dtype, width: int, *operands: Any) -> str:
        block = self.threads.block
        refs = [operand.ref if isinstance(operand, Value) else operand for operand in operands]
        if op == "constant":
            number = f'float("{refs[0]}")' if isinf(refs[0]) else refs[0]
            built = torch.float32 if dtype == torch.bfloat16 else dtype  # the interpreter has none
            full = f"tl.full([], {number}, {_spelled(built)})"
            if dtype.is_floating_point:  # the interpreter mistypes their comparisons as scalars
                full = _broadcast(full, self._thread.ref)
            return self._assign(f"{full}.to({_spelled(dtype)})" if built != dtype else full)
        if op == "iota":
            lanes = _broadcast(f"arange(0, {width}, ACROSS)[None, :]", self._thread.ref)
            return self._assign(f"{lanes}.to({_spelled(dtype)})")
        if op == "splat":
            return self._assign(_broadcast(refs[0], self._lanes(width)))
        if op == "phase":
            halves = self.node("split", dtype, width, operands[0])
            return self._assign(f"convert({halves.ref}[{refs[1]}], ROWS)")
        if op == "weave":
            refs = [self._rows(operand) for operand in operands]
        if op == "div":
            exact = "tl.div_rn({}, {})" if dtype == torch.float32 else "{} / {}"
            return self._assign((exact if dtype.is_floating_point else "{} // {}").format(*refs))
        unsigned = (
            f"tl.uint{operands[0].dtype.itemsize * 8}" if op in ("within", "floordiv") else ""
        )
        fields = {"dtype": _spelled(dtype), "unsigned": unsigned, "block": block, "width": width}
        return self._assign(_SPELLINGS[op].format(*refs, **fields))

    def emit_parameter(self, number: int) -> str:
        return f"n{number}.to(tl.int64)" if self.wide else f"n{number}"

    def pointer(self, name: str, dtype: torch.dtype) -> Pointer:
        return Pointer(self.node("pointer", dtype, 1, name))

    def grid(self, extents: Sequence[Number]) -> Iterator[list[Number]]:
        block, depth, group, spacing, stack = self.threads
        thread: Number = self._thread
        if group > 1:
            self.member = (thread // spacing) & (group - 1)
            thread = thread // (spacing * group) * spacing + (thread & (spacing - 1))
        if group == block:
            thread = 0  # so that what follows from the item is the same in every thread
        planes, stacks = extents[0], stacked(extents, stack)
        total = prod(stacks)
        for turn in range(depth):
            item = (self._program * depth + turn) * (block // group) + thread
            self._live = item < total  # spare threads repeat the last item and store nothing
            plane, *rest = unravel(minimum(item, total - 1), stacks)
            yield [plane, *rest]
            for _ in range(stack - 1):
                plane += stacks[0]
                self._live = (item < total) & (plane < planes)
                yield [minimum(plane, planes - 1), *rest]

    def range(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        # A while loop, since Triton 3.6 cannot interpret range() over a run-time value.
        counter = self._value(self.lift(start, self.index).ref, self.index)
        stop, step = self.lift(stop, self.index), self.lift(step, self.index)
        yield from self._while(f"{counter.ref} < {stop.ref}", counter, step)

    def upto(self, count: Number, most: Number) -> Iterator[tuple[Number, Number]]:
        if most is None:  # for as long as any thread of the program wants to
            counter = self._value(self.constant(0, self.index).ref, self.index)
            wanting = f"({counter.ref} < {self._rows(count)}).to(tl.int32)"
            trips: Any = self._while(
                f"sum_of({wanting}) > 0", counter, self.constant(1, self.index)
            )
        else:
            trips = self.range(0, most) if isinstance(most, Value) else range(most)
        for trip in trips:
            yield trip, trip < count

    def _while(self, condition: str, counter: Value, step: Value) -> Iterator[Value]:
        self._write(f"while {condition}:")
        self._indent += 1
        with self.scope():
            yield counter
        self._write(f"{counter.ref} += {step.ref}")
        self._indent -= 1

    def contest(self, old: Value, new: Value, greatest: bool) -> tuple[Value, Value]:
        if old.dtype not in PAIRED:
            return super().contest(old, new, greatest)
        # A select would take the pairs apart. An old NaN counts as the infinity that beats numbers.
        bar = self.apply("minnum", old, inf) if greatest else self.apply("maxnum", old, -inf)
        bar, rival = bar.to(torch.float32), new.to(torch.float32)  # for the interpreter's sake
        return (maximum(old, new), bar >= rival) if greatest else (minimum(old, new), bar <= rival)

    def inside(self, first: Number, width: int, extent: Number) -> Number:
        return within(first, extent)  # an aligned access is all inside or all outside

    def load(self, address: Value, mask: Number, other: Value) -> Value:
        if other.width * other.dtype.itemsize > ACCESS_BYTES:
            half = self.constant(0, other.dtype, other.width // 2)
            parts = [self.load(part, mask, half) for part in self._halves(address, half.width)]
            joined = weave([part.phase(i, half.width) for part in parts for i in range(half.width)])
            return where(mask, joined, other)
        if other.dtype in (torch.int8, torch.int16) and mask is not True:
            # Triton packs a negative `other` wrongly for these types.
            line = f"tl.load({self._addresses(address, other.width)}, {mask.ref})"
            return where(mask, self._value(line, other.dtype, other.width), other)
        masked = "" if mask is True else f", {mask.ref}, {other.ref}"
        line = f"tl.load({self._addresses(address, other.width)}{masked})"
        return self._value(line, other.dtype, other.width)

    def store(self, address: Value, value: Value, mask: Number) -> None:
        width = value.width
        if width * value.dtype.itemsize > ACCESS_BYTES:
            elements = [value.phase(i, width) for i in range(width)]
            low, high = self._halves(address, width // 2)
            self.store(low, weave(elements[: width // 2]), mask)
            self.store(high, weave(elements[width // 2 :]), mask)
            return
        addresses = self._addresses(address, width)
        self._store(f"tl.store({addresses}, {value.ref}, {every(self._live, mask).ref})")

    def gather(self, base: Pointer, offsets: Value, mask: Value) -> Value:
        width = offsets.width
        each = [(offsets.phase(i, width), mask.phase(i, width)) for i in range(width)]
        return weave([(base + offset).load(1, wanted) for offset, wanted in each])

    def scatter(self, base: Pointer, offsets: Value, value: Value, mask: Value) -> None:
        width = offsets.width
        for i in range(width):
            (base + offsets.phase(i, width)).store(value.phase(i, width), mask.phase(i, width))

    def scatter_max(self, base: Pointer, offsets: Value, value: Value, mask: Value) -> None:
        for i in range(offsets.width):
            offset, mine, wanted = (each.phase(i, offsets.width) for each in (offsets, value, mask))
            operands = (
                self._addresses((base + offset).address, 1),
                self._rows(mine),
                (self._live & wanted).ref,
            )
            # Adding 0 makes a dense copy, which the interpreter's atomics need.
            self._store("tl.atomic_max({}, {} + 0, {}, sem='relaxed')".format(*operands))

    def require(self, condition: Value, message: str) -> None:
        """An assertion on the device, as the host would have to wait to learn the answer."""
        self._write(f"require({condition.ref}, {message!r})")

    def barrier(self) -> None:
        """Waits for the program's other threads, and for the stores of their loops."""
        self._write("barrier()")

    def touch(self, base: Pointer, count: Number) -> None:
        """The first threads of the grid load a sector each, which brings it into L2."""
        step = SECTOR_BYTES // base.address.dtype.itemsize
        sector = self._program * self.threads.block + self._thread
        address = self._addresses((base + sector * step).address, 1)
        self._write(f"tl.load({address}, {(sector < ceil_div(count, step)).ref}, volatile=True)")

    def exchange(self, value: Value, bit: int) -> Value:
        block, distance, width = self.threads.block, self.threads.spacing << bit, value.width
        if distance >= WARP:
            partner = (self._thread ^ distance) * width
            elements = [value.phase(i, width) for i in range(width)]
            return weave(self.look_up([elements], [partner + i for i in range(width)]))
        # The partner's bits are the pair's sum less one's own, and Triton sums by shuffles.
        carrier = torch.int64 if value.dtype.itemsize == 8 else torch.int32
        floating = value.dtype.is_floating_point
        bits = self._rows(value.view(carrier) if floating else value.to(carrier))
        pairs = self._assign(f"tl.reshape({bits}, {[block // distance // 2, 2, distance, width]})")
        line = f"convert(tl.reshape(sum_of({pairs}, 1, True) - {pairs}, [{block}, {width}]), ROWS)"
        theirs = self._value(line, carrier, width)
        return theirs.view(value.dtype) if floating else theirs.to(value.dtype)

    def look_up(self, rows: Sequence[Sequence[Value]], places: Sequence[Value]) -> list[Value]:
        """Reads other threads' values through shared memory.

        The table is in the order (row, thread, column), with columns padded to a power of two.
        """
        block, dtype = self.threads.block, rows[0][0].dtype
        padded = [_padded(row) for row in _padded(rows)]
        table = self._rows(weave([value for row in padded for value in row]))
        table = self._assign(f"tl.reshape({table}, {[block, len(padded), len(padded[0])]})")
        table = self._assign(f"tl.reshape(tl.permute({table}, 1, 0, 2), [{table}.numel])")
        index = weave(_padded(places)).to(torch.int32)
        found = f"tl.gather({table}, tl.reshape({self._rows(index)}, [{block * index.width}]), 0)"
        line = f"convert(tl.reshape({found}, [{block}, {index.width}]), ROWS)"
        result = self._value(line, dtype, index.width)
        return [result.phase(i, index.width) for i in range(len(places))]

    def declare(self, initial: Value) -> Value:
        return self._value(self._rows(initial), initial.dtype, initial.width)

    def read(self, cell: Value) -> Value:
        return self._value(cell.ref, cell.dtype, cell.width)

    def write(self, cell: Value, value: Value) -> None:
        self._write(f"{cell.ref} = {self._rows(value)}")

    def _store(self, line: str) -> None:
        self._write(line) if self._indent > 1 else self._stores.append(line)

    def _addresses(self, address: Value, width: int) -> str:
        if width == 1:
            return self._rows(address)
        row = self._assign(f"{address.ref} + {self._lanes(width)}")
        return self._assign(f"tl.multiple_of({row}, [1, {width * address.dtype.itemsize}])")

    def _lanes(self, width: int) -> str:
        return str(self.node("iota", torch.int32, width).ref)

    def _halves(self, address: Value, width: int) -> tuple[Value, Value]:
        return address, (Pointer(address) + width).address

    def _rows(self, value: Value) -> str:
        """The value with a row for each thread, even if they all agree."""
        return (
            value.ref if value.ref in self._by_thread else _broadcast(value.ref, self._thread.ref)
        )

    def _value(self, expression: str, dtype: torch.dtype, width: int = 1) -> Value:
        return Value(self, self._assign(expression), dtype, width)

    def _assign(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._write(f"{name} = {expression}")
        if "arange" in expression or not self._by_thread.isdisjoint(_NAME.findall(expression)):
            self._by_thread.add(name)
        return name

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._indent + line)
