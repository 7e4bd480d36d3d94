"""The exceptions that restride raises. Each is also the built-in that a caller would expect."""


class Error(Exception):
    """Base class of every error that restride raises on purpose."""


class FormatError(Error, ValueError):
    """A layout string or a `Format` does not describe a layout."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the conversion cannot use."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type, or an array the wrong dtype."""


class DeviceError(Error, RuntimeError):
    """A device or its driver is absent, or cannot do what was asked."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The result, or memory needed on the way, cannot be allocated."""


class FileError(Error, ValueError):
    """A file cannot be read or written as asked."""
