"""The errors that users see. A subclass of RequestError names a kind of failure; http/ gives it a status."""


class RequestError(Exception):
    """A failed request. `message` goes to the client, so it names the cause and holds no path or traceback."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        # Either may quote a lone surrogate from the request, which no encoder takes.
        message, param = message.encode(errors="replace").decode(), param and param.encode(errors="replace").decode()
        super().__init__(message, param, code)
        self.message, self.param, self.code = message, param, code

    def __str__(self) -> str:
        return self.message


class InvalidRequestError(RequestError):
    """The request itself is at fault, and would fail again."""


class RateLimitError(RequestError):
    """The client has too many requests waiting."""


class InternalError(RequestError):
    """The server is at fault."""


class UnavailableError(RequestError):
    """The server is busy, loading or stopping, so a retry may succeed."""


class RequestTimeoutError(RequestError):
    """The request outlasted one of the server's time limits."""


class StartupError(Exception):
    """The server cannot start. The message is the one line that is printed before a non-zero exit."""


def build_field_error(param: str, problem: str, code: str = "invalid_value") -> InvalidRequestError:
    """`problem` completes a sentence whose subject is the field `param`."""
    return InvalidRequestError(f"`{param}` {problem}.", param, code)


def build_unsupported_error(param: str, advice: str = "leave it out") -> InvalidRequestError:
    return build_field_error(param, f"is not supported by this server; {advice}", "unsupported_parameter")


def build_conflict_error(param: str, other_param: str) -> InvalidRequestError:
    return build_field_error(param, f"conflicts with `{other_param}`; send only one of them")
