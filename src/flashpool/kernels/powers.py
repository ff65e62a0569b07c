"""Powers and roots of traced values, for lp pooling."""

from __future__ import annotations

from flashpool.trace import Value


def power(base: Value, exponent: float) -> Value:
    """Multiplications and square roots where they do; NaN for a fractional power of a negative."""
    machine = base.machine
    if exponent == 1:
        return base
    if exponent == 0:
        return machine.constant(1, base.dtype, base.width)
    if exponent < 0:
        return 1 / power(base, -exponent)
    if float(exponent).is_integer():
        even = power(base * base, exponent // 2)
        return even * base if exponent % 2 else even
    if float(exponent * 8).is_integer():
        return power(machine.apply("sqrt", base), exponent * 2)
    return machine.apply("exp2", machine.apply("log2", base) * exponent)
