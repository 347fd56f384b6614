"""Give freed memory back to the system, layer by layer.

Statistics and codes that are allocated between one layer's large tensors and the next one's leave holes, which glibc
neither reuses for aligned requests nor hands back unasked.
"""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim() -> None:
    if _TRIM is not None:
        _TRIM(0)
