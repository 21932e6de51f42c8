"""Lets an object that pickles temporary tensors be an argument of a spawned process."""

from multiprocessing.context import get_spawning_popen


def keep_for_child(tensors: object) -> None:
    """torch passes each tensor as a file descriptor, which is closed when the tensor is freed.

    The child inherits descriptors only after the pickler has gone, so they need another owner.
    """
    if (popen := get_spawning_popen()) is not None:
        vars(popen).setdefault("_ferrule_tensors", []).append(tensors)
