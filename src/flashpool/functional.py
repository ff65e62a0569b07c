"""`torch.nn.functional`'s pooling, under the same names and signatures.

Each function's parameters and documentation are those of its parser in `flashpool.arguments`.
"""

from flashpool import arguments
from flashpool.entry import pooling
from flashpool.unpool import unpooling

max_pool1d = pooling("max_pool1d", "max", 1, arguments.extremes)
"""The maximum of each 1-d window, and optionally where it is."""
max_pool2d = pooling("max_pool2d", "max", 2, arguments.extremes)
"""The maximum of each 2-d window, and optionally where it is."""
max_pool3d = pooling("max_pool3d", "max", 3, arguments.extremes)
"""The maximum of each 3-d window, and optionally where it is."""

max_pool1d_with_indices = pooling(
    "max_pool1d_with_indices", "max", 1, arguments.extremes_with_indices
)
"""The maximum of each 1-d window and where it is."""
max_pool2d_with_indices = pooling(
    "max_pool2d_with_indices", "max", 2, arguments.extremes_with_indices
)
"""The maximum of each 2-d window and where it is."""
max_pool3d_with_indices = pooling(
    "max_pool3d_with_indices", "max", 3, arguments.extremes_with_indices
)
"""The maximum of each 3-d window and where it is."""

min_pool1d = pooling("min_pool1d", "min", 1, arguments.extremes)
"""The minimum of each 1-d window, and optionally where it is."""
min_pool2d = pooling("min_pool2d", "min", 2, arguments.extremes)
"""The minimum of each 2-d window, and optionally where it is."""
min_pool3d = pooling("min_pool3d", "min", 3, arguments.extremes)
"""The minimum of each 3-d window, and optionally where it is."""

avg_pool1d = pooling("avg_pool1d", "avg", 1, arguments.averages)
"""The mean of each 1-d window."""
avg_pool2d = pooling("avg_pool2d", "avg", 2, arguments.averages)
"""The mean of each 2-d window."""
avg_pool3d = pooling("avg_pool3d", "avg", 3, arguments.averages)
"""The mean of each 3-d window."""

sum_pool1d = pooling("sum_pool1d", "sum", 1, arguments.sums)
"""The sum of each 1-d window."""
sum_pool2d = pooling("sum_pool2d", "sum", 2, arguments.sums)
"""The sum of each 2-d window."""
sum_pool3d = pooling("sum_pool3d", "sum", 3, arguments.sums)
"""The sum of each 3-d window."""

lp_pool1d = pooling("lp_pool1d", "lp", 1, arguments.norms)
"""The root of the sum of powers of each 1-d window."""
lp_pool2d = pooling("lp_pool2d", "lp", 2, arguments.norms)
"""The root of the sum of powers of each 2-d window."""
lp_pool3d = pooling("lp_pool3d", "lp", 3, arguments.norms)
"""The root of the sum of powers of each 3-d window."""

adaptive_avg_pool1d = pooling("adaptive_avg_pool1d", "avg", 1, arguments.bins)
"""The mean of each of `output_size` 1-d bins."""
adaptive_avg_pool2d = pooling("adaptive_avg_pool2d", "avg", 2, arguments.bins)
"""The mean of each of `output_size` 2-d bins."""
adaptive_avg_pool3d = pooling("adaptive_avg_pool3d", "avg", 3, arguments.bins)
"""The mean of each of `output_size` 3-d bins."""

adaptive_max_pool1d = pooling("adaptive_max_pool1d", "max", 1, arguments.extreme_bins)
"""The maximum of each of `output_size` 1-d bins, and optionally where it is."""
adaptive_max_pool2d = pooling("adaptive_max_pool2d", "max", 2, arguments.extreme_bins)
"""The maximum of each of `output_size` 2-d bins, and optionally where it is."""
adaptive_max_pool3d = pooling("adaptive_max_pool3d", "max", 3, arguments.extreme_bins)
"""The maximum of each of `output_size` 3-d bins, and optionally where it is."""

adaptive_max_pool1d_with_indices = pooling(
    "adaptive_max_pool1d_with_indices", "max", 1, arguments.bins_with_indices
)
"""The maximum of each of `output_size` 1-d bins and where it is."""
adaptive_max_pool2d_with_indices = pooling(
    "adaptive_max_pool2d_with_indices", "max", 2, arguments.bins_with_indices
)
"""The maximum of each of `output_size` 2-d bins and where it is."""
adaptive_max_pool3d_with_indices = pooling(
    "adaptive_max_pool3d_with_indices", "max", 3, arguments.bins_with_indices
)
"""The maximum of each of `output_size` 3-d bins and where it is."""

max_unpool1d = unpooling("max_unpool1d", 1)
"""Zeros, with each input at its index in a 1-d plane."""
max_unpool2d = unpooling("max_unpool2d", 2)
"""Zeros, with each input at its index in a 2-d plane."""
max_unpool3d = unpooling("max_unpool3d", 3)
"""Zeros, with each input at its index in a 3-d plane."""
