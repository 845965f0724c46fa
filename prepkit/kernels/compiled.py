"""Plain loops that numba compiles. It is slow to import, so that waits for a loop's first call."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from prepkit.starting import LOCAL_SPACE, kernel_cache

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Mark a loop for compiling. Only its own module may call it, as it is replaced there."""

    @wraps(function)
    def first_call(*arguments: Any) -> Any:
        import numba

        numba.config.CACHE_DIR = kernel_cache(os.environ.get(LOCAL_SPACE))
        module = function.__globals__
        for name, value in list(module.items()):  # a compiled loop calls only compiled ones
            if getattr(value, "awaits_compiling", False):
                module[name] = numba.njit(cache=True, nogil=True)(value.__wrapped__)
        return module[function.__name__](*arguments)

    vars(first_call)["awaits_compiling"] = True
    return cast(F, first_call)
