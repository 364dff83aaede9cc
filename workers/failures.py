"""The exceptions by which a call's function gives its executor something other than a result."""

from needle.messages import Status


class CallFailedError(Exception):
    """The call ends with `status`, and `message` is returned to the model unchanged."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class CallPaused(Exception):
    """The call's child run has stopped for approval, so the call has no outcome yet."""
