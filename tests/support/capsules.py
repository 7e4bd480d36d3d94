"""Python's capsules, in which other libraries hand out raw pointers."""

import ctypes

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def pointer_in(capsule, name=None):
    return _pointer(capsule, name)
