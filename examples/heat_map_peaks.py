"""Find the peaks of a heat map: the pixels that win their own window."""

import torch

import flashpool

rows, columns = torch.meshgrid(torch.arange(48), torch.arange(64), indexing="ij")
centres = [[10, 12], [30, 50]]
heat = sum(torch.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 20) for y, x in centres)[None]

# Comparing indices, not values, leaves one peak on a plateau.
_, winners = flashpool.max_pool2d_with_indices(heat, 9, 1, "same", index_dtype=torch.int16)
peaks = ((winners == rows * 64 + columns) & (heat > 0.5))[0].nonzero().tolist()

assert peaks == centres
print("peaks at", peaks)
