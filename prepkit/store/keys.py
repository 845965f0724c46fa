"""The one function that names results by all that decides them."""

from prepkit.store.digest import digest


def key_of(tag: str, *inputs: object) -> str:
    """Return the key of a result, from the kind of work and its version, parameters and inputs.

    An input that is itself a result is given by its key. Batch sizes, devices, workers and Slurm
    options are never inputs, and a threshold is one only of the selection that it makes.
    """
    return digest(tag, *inputs)
