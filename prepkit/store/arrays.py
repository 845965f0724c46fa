"""Arrays on disk that need not fit in memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from prepkit.kernels.columns import Array
from prepkit.store.commit import new_file


def write_array(path: Path, kind: np.dtype[Any], pieces: Iterable[Array]) -> None:
    with new_file(path) as draft, draft.open("wb") as file:

        def write_header(rows: int) -> None:  # numpy leaves room in it for any number
            described = {"descr": np.lib.format.dtype_to_descr(kind), "fortran_order": False}
            np.lib.format.write_array_header_1_0(file, described | {"shape": (rows,)})

        write_header(rows := 0)
        for piece in pieces:
            file.write(np.ascontiguousarray(piece, kind).tobytes())
            rows += len(piece)
        file.seek(0)
        write_header(rows)
