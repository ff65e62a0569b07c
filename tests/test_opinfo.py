"""Torch's own sample inputs for these operators."""

import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import flashpool as fp
from flashpool.dropin import TORCH

OPERATORS = [op for op in op_db if op.name.removeprefix("nn.functional.") in TORCH]


def compare(op, sample):
    name = op.name.removeprefix("nn.functional.")
    if "unpool" in name:
        planes = sample.args[0].flatten(-int(name[-2])).sort().values
        if (planes[..., 1:] == planes[..., :-1]).any():
            return  # which of equal indices wins is left open by torch
    results = []
    for function in (getattr(fp, name), TORCH[name]):
        # Contiguous for torch, whose channels-last average backward is wrong on a GPU.
        input = sample.input.detach() if not results else sample.input.detach().contiguous()
        result = function(input.requires_grad_(), *sample.args, **sample.kwargs)
        output = result[0] if isinstance(result, tuple) else result
        upstream = torch.arange(output.numel()).to(output).cos().view(output.shape)
        results.append((result, torch.autograd.grad(output, input, upstream)))
    torch.testing.assert_close(*results, equal_nan=True, msg=lambda text: f"{sample}\n{text}")


@pytest.mark.parametrize("share", [12, pytest.param(None, marks=pytest.mark.stress)])
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.formatted_name)
def test_samples(hardware, op, share):
    samples = list(op.sample_inputs(hardware.device, torch.float64))
    for sample in random.Random(0).sample(samples, min(share or len(samples), len(samples))):
        compare(op, sample)
    assert hardware.launched
