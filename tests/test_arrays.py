import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flashpool as fp
from flashpool.arrays import from_array

ARRAY = np.random.default_rng(0).standard_normal((2, 8, 10), np.float32)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("array", "shares"),
    [
        (ARRAY, True),
        (read_only(ARRAY), True),
        (ARRAY[:, ::2].transpose(0, 2, 1), True),
        (np.broadcast_to(ARRAY[:1], ARRAY.shape), True),
        (ARRAY > 0, True),
        (ARRAY[:, ::-1], False),
        (ARRAY.astype(">f4"), False),
        (np.frombuffer(b"." + ARRAY.tobytes(), np.float32, offset=1).reshape(ARRAY.shape), False),
    ],
)
def test_numpy_in_gives_numpy_out(cpu, array, shares):
    output, indices = fp.max_pool2d(array, 2, return_indices=True)
    expected = F.max_pool2d(
        torch.tensor(array.astype(np.float32, order="C")), 2, return_indices=True
    )
    assert type(output) is type(indices) is np.ndarray and cpu.launched
    np.testing.assert_array_equal((output, indices), expected)
    assert (from_array(array)[0].data_ptr() == array.ctypes.data) == shares


def test_numpy_unpooling():
    output = fp.max_unpool1d(np.array([[1.0, 2]]), np.array([[1, 2]]), 2)
    assert output.tolist() == [[0, 1, 2, 0]]


def test_an_array_of_strings_is_refused():
    with pytest.raises(fp.PoolError, match=r"max_pool1d: input dtype .* <U1"):
        fp.max_pool1d(np.array([["a", "b"]]), 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cupy_on_its_own_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.zeros((64, 1024, 1024), cupy.float32)
        for _ in range(50):  # still running when the pool is queued
            array += 1
        output = fp.max_pool2d(array, 2)
        assert isinstance(output, cupy.ndarray) and bool((output == 50).all())
        assert fp.max_pool1d(cupy.arange(4.0)[None, ::-1], 2).tolist() == [[3, 1]]
