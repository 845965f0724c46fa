"""A split as one `.pt` file of plain tensors. It may be larger than memory."""

import shutil
import tempfile
from contextlib import ExitStack
from math import prod
from pathlib import Path

import torch

from prepkit.loading.padding import widen
from prepkit.loading.views import View
from prepkit.store.commit import new_file


def _spool_parent(target: Path, size: int) -> Path:
    """Return the folder for `size` bytes of scratch files: the local one, if it has ample room."""
    local = Path(tempfile.gettempdir())
    return local if shutil.disk_usage(local).free > 2 * size + (1 << 30) else target.parent


def write(view: View, target: Path) -> None:
    """Spool each column to a file, and save tensors that map those files."""
    first_row = widen(view.rows(range(min(len(view), 1)), full_width=True))
    size = len(view) * sum(values.nbytes for values in first_row.values())
    with tempfile.TemporaryDirectory(dir=_spool_parent(target, size)) as spool:
        with ExitStack() as stack:
            files = {name: stack.enter_context(Path(spool, name).open("wb")) for name in first_row}
            for indices in view.runs():
                for name, values in widen(view.rows(indices, full_width=True)).items():
                    files[name].write(values.data)
        tensors = {}
        for name, values in first_row.items():
            shape = (len(view), *values.shape[1:])
            dtype = torch.from_numpy(values).dtype
            mapped = torch.from_file(f"{spool}/{name}", shared=True, size=prod(shape), dtype=dtype)
            tensors[name] = mapped.view(shape)
        # Through a file object: given a path, torch writes its name into the bytes.
        with new_file(target) as path, path.open("wb") as file:
            try:
                torch.save(tensors, file)
            except RuntimeError as error:  # torch wraps a full disk in an error of its own
                raise error.__context__ or error from None
