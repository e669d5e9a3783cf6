"""What a call raises."""

import grpc


class ShardplanError(Exception):
    """A failed call. `message` is the server's own, wherever the server was reached."""

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN

    # Pickle calls this with the message alone, and then restores the attributes.
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class InvalidArgumentError(ShardplanError, ValueError):
    """The request is malformed. The client raises this too, for what it cannot send."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(ShardplanError):
    """The server has no rule for the op."""

    code = grpc.StatusCode.NOT_FOUND


class FailedPreconditionError(ShardplanError):
    """The request is well formed, but nothing meets it: no strategy, or no plan in the budget."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class ResourceExhaustedError(ShardplanError):
    """The request or its reply is past one of the server's limits."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class UnavailableError(ShardplanError):
    """No server could be reached, or none had room for the call, retries included."""

    code = grpc.StatusCode.UNAVAILABLE


class DeadlineExceededError(ShardplanError):
    """No answer came in time."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


_ERROR_TYPES = {error_type.code: error_type for error_type in ShardplanError.__subclasses__()}
_CODES_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode}


def error_from_status(code: grpc.StatusCode | int, message: str) -> ShardplanError:
    """The exception for a gRPC status, whose code may be given by its number."""
    if isinstance(code, int):
        code = _CODES_BY_NUMBER.get(code, grpc.StatusCode.UNKNOWN)
    error = _ERROR_TYPES.get(code, ShardplanError)(message)
    error.code = code
    return error
