"""The errors that reach a user as one line, each with its exit status."""


class PplflowError(Exception):
    """The work failed for a reason that the message names."""

    exit_status = 1


class InputError(PplflowError, ValueError):
    """A setting, file or model is unusable. The message says what, where, and what to do."""

    exit_status = 2
