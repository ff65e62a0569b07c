"""Whether a tensor may go straight to the kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether a transform or tracer is at work that only torch's own operators can serve."""
    return bool(
        _are_functorch_transforms_active() or forward_ad._current_level >= 0 or _get_tracing_state()
    )


def is_plain(tensor: Any) -> bool:
    """Whether the tensor is just its memory, and nothing is watching what is done with it."""
    return (
        type(tensor) in PLAIN
        and not (is_compiling() or _len_torch_dispatch_stack() or is_transformed())
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def is_bare(tensor: Tensor) -> bool:
    """Whether it is plain, is not a batch of gradients, and autograd records nothing."""
    return is_plain(tensor) and not (torch.is_grad_enabled() or is_legacy_batchedtensor(tensor))
