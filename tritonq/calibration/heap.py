"""Keep the process's memory from growing with the number of layers.

Statistics that are allocated between the large temporaries of one layer and the next leave holes, which glibc neither
reuses for aligned requests nor hands back unasked.
"""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim() -> None:
    if _TRIM is not None:
        _TRIM(0)
