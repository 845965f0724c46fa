"""The entry point of the `prepkit` command, which sets up the process before any large import."""

import gc
import os
import sys

from prepkit.starting import collect_rarely


def main() -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts one for each core
    collect_rarely()
    gc.disable()  # until the command has been imported
    from prepkit import cli

    return cli.main(owns_process=True)


if __name__ == "__main__":
    sys.exit(main())
