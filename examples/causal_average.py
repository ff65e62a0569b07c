"""A moving average over the last 24 steps that never looks ahead."""

import torch

import flashpool

series = torch.randn(8, 500, 16)  # batch, time, features: pooled through a view, with no copy
smooth = flashpool.avg_pool1d(series.mT, 24, 1, padding=((23, 0),), count_include_pad=False).mT

torch.testing.assert_close(smooth[:, 2], series[:, :3].mean(1))
torch.testing.assert_close(smooth[:, 99], series[:, 76:100].mean(1))
print("smoothed", tuple(smooth.shape))
