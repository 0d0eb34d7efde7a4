"""The error of this package."""


class CheckpointError(ValueError):
    """A run or its checkpoint cannot be found, read, written or continued."""
