"""Forward and backward through a plan, into buffers that are allocated once, without autograd."""

import torch

import flashpool

input = torch.randn(4, 16, 56, 56)
plan = flashpool.plan(flashpool.max_pool2d, input, kernel_size=3, stride=2, padding=1)
print(plan)

output, offsets, gradient = (
    torch.empty(plan.output_shape),
    plan.new_offsets(),
    torch.empty_like(input),
)
plan.forward(input, output, offsets=offsets)
plan.backward(2 * output, gradient, offsets=offsets)  # of the sum of squares

torch.max_pool2d(input.requires_grad_(), 3, 2, 1).square().sum().backward()
torch.testing.assert_close(gradient, input.grad)
