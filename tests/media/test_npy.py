"""The quick way of reading .npy gives what NumPy's own reader does."""

import io

import numpy as np
import pytest

from streammix.media.expansion import read_npy


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "?", "u1", "<f2", "<c8", "<U2"])
@pytest.mark.parametrize("shape", [(6,), (1,), (0,), (), (2, 3)])
def test_an_array_comes_back_as_it_was_saved_and_can_be_changed(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    read = read_npy(saved(array))
    np.testing.assert_array_equal(read, array, strict=True)
    assert read.flags.writeable


def test_a_cut_array_is_an_error():
    with pytest.raises(ValueError, match=r"EOF|read"):
        read_npy(saved(np.arange(6))[:-1])
