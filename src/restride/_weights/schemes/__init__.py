"""How other engines store quantised weights. Each scheme is a declaration that the one engine runs."""

from restride._base.errors import ArgumentError
from restride._weights.schemes import floats, gguf, integers
from restride._weights.schemes.declaration import Scheme

SCHEMES = {scheme.name: scheme for scheme in (*integers.SCHEMES, *floats.SCHEMES, *gguf.SCHEMES)}


def find_scheme(name: object) -> Scheme:
    if scheme := SCHEMES.get(str(name).strip().lower()):
        return scheme
    raise ArgumentError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
