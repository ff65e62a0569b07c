"""Grow and shrink a boolean mask, as a NumPy array and with no cast."""

import numpy as np

import flashpool

mask = np.zeros((1, 64, 64), bool)
mask[0, 30:34, 30:34] = True

grown = flashpool.max_pool2d(mask, 11, stride=1, padding="same")
restored = flashpool.min_pool2d(grown, 11, stride=1, padding="same")

assert grown.sum() == 14 * 14 and (restored == mask).all()
print(f"{mask.sum()} pixels grew to {grown.sum()}")
