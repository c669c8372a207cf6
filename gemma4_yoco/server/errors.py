"""Failures, as OpenAI and Anthropic report them."""

from typing import Any

from starlette.requests import ClientDisconnect

from gemma4_yoco.errors import InputError, NonFiniteError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MAX_MESSAGE = 500  # a message may quote the request
DISCONNECTED = 499  # nginx's status, which only the metrics see


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(" ".join(message[:_MAX_MESSAGE].split()))
        self.param, self.status, self.code = param and param[:_MAX_MESSAGE], status, code
        self.headers = _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, kind), "message": str(self)}
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": error | details}


def unsupported(param: str, advice: str = "") -> ApiError:
    message = f"{param} is not supported{advice and ': '}{advice}"
    return ApiError(message, param, code="unsupported_parameter")


def unenforceable(param: str, problem: str) -> ApiError:
    """Leaves out llguidance's listing of the grammar, which the client never wrote."""
    causes = (line for line in problem.splitlines() if line[:1].isalnum() and " | " not in line)
    return ApiError(f"{param} cannot be enforced: {' '.join(causes)}", param)


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case NonFiniteError():
            return ApiError(str(error), status=500)
        case InputError():
            return ApiError(str(error))
        case ClientDisconnect():
            return ApiError("the client went away", status=DISCONNECTED)
    return ApiError("the server failed; its log has the cause", status=500)
