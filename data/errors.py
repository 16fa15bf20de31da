class DataError(ValueError):
    """A mistake that the user can put right; the message names its cause."""
