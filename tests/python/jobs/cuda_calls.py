"""What scenarios on the stand-in share: CUDA's own functions, and the two modes."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

from torch import cuda

DRIVER = ctypes.CDLL(None)


def use_pages():
    cuda.memory._set_allocator_settings("expandable_segments:True")


def in_each_mode(scenario):
    """Makes two scenarios of a function that takes `paged`."""

    def add(function):
        def with_segments():
            function(False)

        def with_pages():
            use_pages()
            function(True)

        for each in (with_segments, with_pages):
            each.__name__ = f"{function.__name__}_{each.__name__}"
            scenario(each)

    return add


def made_by(function, *arguments):
    handle = c_void_p()
    assert getattr(DRIVER, function)(byref(handle), *arguments) == 0
    return handle.value


def current_context():
    return made_by("cuCtxGetCurrent")


def fill(tensor, stream):
    """Writes the whole tensor, in a way that the stand-in sees. Returns CUDA's status."""
    address, size = c_void_p(tensor.data_ptr()), c_size_t(tensor.numel())
    return DRIVER.cudaMemsetAsync(address, 0, size, c_void_p(stream.cuda_stream))
