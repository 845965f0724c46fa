"""Writing arrays that need not fit in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.store.commit import new_file


def _write_header(file: IO[bytes], dtype: np.dtype[Any], rows: int) -> None:
    header = {
        "descr": np.lib.format.dtype_to_descr(dtype),
        "fortran_order": False,
        "shape": (rows,),
    }
    np.lib.format.write_array_header_1_0(file, header)


def write_array(path: Path, dtype: np.dtype[Any], pieces: Iterable[Array]) -> None:
    """Write the pieces, end to end, as one .npy file. Only one is in memory at a time."""
    with new_file(path) as draft, draft.open("wb") as file:
        # numpy pads the header, so the real count fits over this one once it is known.
        _write_header(file, dtype, rows=0)
        rows = 0
        for piece in pieces:
            file.write(np.ascontiguousarray(piece, dtype).tobytes())
            rows += len(piece)
        file.seek(0)
        _write_header(file, dtype, rows)
