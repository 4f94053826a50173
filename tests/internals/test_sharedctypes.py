"""multiprocessing's private names still do what we use them for."""

import multiprocessing
import os

from streammix.internals.sharedctypes import descriptor_of


def test_an_arrays_descriptor_is_the_file_that_holds_it():
    array = multiprocessing.RawArray("c", b"a mark in shared memory")
    descriptor = descriptor_of(array)
    assert array.raw in os.pread(descriptor, os.fstat(descriptor).st_size, 0)
