"""The error that flashpool raises, and the one place where it gets the caller's name."""

from __future__ import annotations


class PoolError(RuntimeError, ValueError):
    """A wrong value, rank, dtype or device.

    Torch raises `RuntimeError` for some of these and `ValueError` for others, so this is both.
    """


def in_context(function: str, error: Exception) -> Exception:
    """The same error with the name of the public function in front."""
    return type(error)(f"{function}: {error}")
