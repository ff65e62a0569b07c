"""`torch.nn`'s pooling modules, as subclasses that run flashpool's kernels.

Options that torch lacks are keywords. They are stored only where they are given, so a module
without them has the state of torch's.
"""

from __future__ import annotations

import re
from functools import update_wrapper
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.pooling import _MaxPoolNd

from flashpool import functional
from flashpool.arguments import OutputSize, Padding, Size
from flashpool.dropin import STAND_INS
from flashpool.errors import PoolError


def _scripted_as(theirs: Any, ours: Any) -> Any:
    """Our `forward`, with the source and the globals of torch's for TorchScript to read."""
    forward = FunctionType(ours.__code__, theirs.__globals__, argdefs=ours.__defaults__)
    return update_wrapper(forward, theirs)


class _Pooling(nn.Module):
    """Calls the function that is named like the class. Each `forward` is one call, for speed."""

    # One that `convert` made stands in for torch's, and hands it what the kernels do not take.
    converted = 0  # an index, which Dynamo in torch 2.11 does not take as a bool
    extras = {}  # type: dict[str, Any]  # noqa: RUF012  (TorchScript would read an annotation)

    if TYPE_CHECKING:
        _functions: tuple[Any, Any]  # ours, and the stand-in for torch's

    def __init_subclass__(cls: Any) -> None:
        if cls.__module__ == __name__ and not cls.__name__.startswith("_"):
            name = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", cls.__name__).lower()
            cls._functions = getattr(functional, name), STAND_INS.get(name)
            cls.forward = _scripted_as(cls.__bases__[-1].forward, cls.forward)

    def _keep_extras(self, **options: tuple[Any, Any]) -> None:
        """Each option is its value and its default."""
        if extras := {
            name: value for name, (value, default) in options.items() if value != default
        }:
            self.extras = extras

    def extra_repr(self) -> str:
        return super().extra_repr() + "".join(f", {k}={v!r}" for k, v in self.extras.items())

    def __prepare_scriptable__(self) -> nn.Module:
        if self.extras or self._functions[1] is None:
            raise PoolError(f"TorchScript runs torch's pooling, which has no {self}")
        return self


class _Extreme(_Pooling):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        padding_mode: str | None = None,
        index_dtype: torch.dtype = torch.int64,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
        self._keep_extras(padding_mode=(padding_mode, None), index_dtype=(index_dtype, torch.int64))

    def forward(self, input: Tensor) -> Any:
        return self._functions[self.converted](
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
            **self.extras,
        )


class _Average(_Pooling):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: Size = 1,
        padding_mode: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        if isinstance(padding, str):
            vars(self)["padding"] = padding  # which torch's 1-d module would split into letters
        self._keep_extras(dilation=(dilation, 1), padding_mode=(padding_mode, None))
        if hasattr(self, "divisor_override"):
            self.divisor_override = divisor_override
        elif divisor_override is not None:
            self.extras = {**self.extras, "divisor_override": divisor_override}

    def forward(self, input: Tensor) -> Any:
        return self._functions[self.converted](
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
            **self.extras,
        )


class _Sum(_Pooling):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        *,
        padding_mode: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, False, ceil_mode)
        self._keep_extras(padding_mode=(padding_mode, None))

    def forward(self, input: Tensor) -> Any:
        return self._functions[self.converted](
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            **self.extras,
        )


class _Norm(_Pooling):
    def forward(self, input: Tensor) -> Any:
        return self._functions[self.converted](
            input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode
        )


class _AdaptiveAverage(_Pooling):
    def forward(self, input: Tensor) -> Any:
        return self._functions[self.converted](input, self.output_size)


class _AdaptiveMax(_Pooling):
    def __init__(
        self,
        output_size: OutputSize,
        return_indices: bool = False,
        *,
        index_dtype: torch.dtype = torch.int64,
    ) -> None:
        super().__init__(output_size, return_indices)
        self._keep_extras(index_dtype=(index_dtype, torch.int64))

    def forward(self, input: Tensor) -> Any:
        return self._functions[self.converted](
            input, self.output_size, self.return_indices, **self.extras
        )


class _Unpool(_Pooling):
    def forward(
        self, input: Tensor, indices: Tensor, output_size: list[int] | None = None
    ) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding
        return self._functions[self.converted](input, indices, *geometry, output_size)


class MaxPool1d(_Extreme, nn.MaxPool1d):
    """`flashpool.max_pool1d` as a module."""


class MaxPool2d(_Extreme, nn.MaxPool2d):
    """`flashpool.max_pool2d` as a module."""


class MaxPool3d(_Extreme, nn.MaxPool3d):
    """`flashpool.max_pool3d` as a module."""


class MinPool1d(_Extreme, _MaxPoolNd):
    """`flashpool.min_pool1d` as a module."""


class MinPool2d(_Extreme, _MaxPoolNd):
    """`flashpool.min_pool2d` as a module."""


class MinPool3d(_Extreme, _MaxPoolNd):
    """`flashpool.min_pool3d` as a module."""


class AvgPool1d(_Average, nn.AvgPool1d):
    """`flashpool.avg_pool1d` as a module."""

    def forward(self, input: Tensor) -> Any:
        return self._functions[self.converted](
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            **self.extras,
        )


class AvgPool2d(_Average, nn.AvgPool2d):
    """`flashpool.avg_pool2d` as a module."""


class AvgPool3d(_Average, nn.AvgPool3d):
    """`flashpool.avg_pool3d` as a module."""


class SumPool1d(_Sum, _MaxPoolNd):
    """`flashpool.sum_pool1d` as a module."""


class SumPool2d(_Sum, _MaxPoolNd):
    """`flashpool.sum_pool2d` as a module."""


class SumPool3d(_Sum, _MaxPoolNd):
    """`flashpool.sum_pool3d` as a module."""


class LPPool1d(_Norm, nn.LPPool1d):
    """`flashpool.lp_pool1d` as a module."""


class LPPool2d(_Norm, nn.LPPool2d):
    """`flashpool.lp_pool2d` as a module."""


class LPPool3d(_Norm, nn.LPPool3d):
    """`flashpool.lp_pool3d` as a module."""


class AdaptiveAvgPool1d(_AdaptiveAverage, nn.AdaptiveAvgPool1d):
    """`flashpool.adaptive_avg_pool1d` as a module."""


class AdaptiveAvgPool2d(_AdaptiveAverage, nn.AdaptiveAvgPool2d):
    """`flashpool.adaptive_avg_pool2d` as a module."""


class AdaptiveAvgPool3d(_AdaptiveAverage, nn.AdaptiveAvgPool3d):
    """`flashpool.adaptive_avg_pool3d` as a module."""


class AdaptiveMaxPool1d(_AdaptiveMax, nn.AdaptiveMaxPool1d):
    """`flashpool.adaptive_max_pool1d` as a module."""


class AdaptiveMaxPool2d(_AdaptiveMax, nn.AdaptiveMaxPool2d):
    """`flashpool.adaptive_max_pool2d` as a module."""


class AdaptiveMaxPool3d(_AdaptiveMax, nn.AdaptiveMaxPool3d):
    """`flashpool.adaptive_max_pool3d` as a module."""


class MaxUnpool1d(_Unpool, nn.MaxUnpool1d):
    """`flashpool.max_unpool1d` as a module."""


class MaxUnpool2d(_Unpool, nn.MaxUnpool2d):
    """`flashpool.max_unpool2d` as a module."""


class MaxUnpool3d(_Unpool, nn.MaxUnpool3d):
    """`flashpool.max_unpool3d` as a module."""
