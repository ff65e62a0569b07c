"""16-bit floats as bit patterns, for bfloat16 everywhere and float16 without F16C."""

from __future__ import annotations

import torch

from flashpool.trace import Value, minimum, where

_REBIAS = 112  # float32's exponent bias less float16's


def from_bfloat16(bits: Value) -> Value:
    return (bits.to(torch.int32) << 16).view(torch.float32)


def to_bfloat16(value: Value) -> Value:
    """A NaN that came from bfloat16 or from arithmetic has no low bits to carry out of."""
    bits = value.view(torch.int32)
    return ((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).to(torch.int16)


def cut_to_bfloat16(value: Value) -> Value:
    return (value.view(torch.int32) >> 16).to(torch.int16)


def from_float16(bits: Value) -> Value:
    word = bits.to(torch.int32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, 2 * _REBIAS << 23, _REBIAS << 23)
    subnormal = (magnitude.to(torch.float32) * 2.0**-24).view(torch.int32)
    return (where(magnitude < 0x400, subnormal, normal) | (word & -(1 << 31))).view(torch.float32)


def to_float16(value: Value) -> Value:
    magnitude = abs(value).view(torch.int32)
    normal = (magnitude + ((magnitude >> 13) & 1) + (0xFFF - (_REBIAS << 23))) >> 13
    # Adding a half leaves just the bits of a float16 subnormal, rounded, in the significand.
    subnormal = (abs(value) + 0.5).view(torch.int32) - (126 << 23)
    bits = where(abs(value) < 2.0**-14, subnormal, minimum(normal, 0x7C00))
    sign = (value.view(torch.int32) >> 16) & 0x8000
    return (where(value.isnan(), 0x7E00, bits) | sign).to(torch.int16)
