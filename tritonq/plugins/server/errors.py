"""The error that a client gets, in OpenAI's form."""

from typing import Any

Json = dict[str, Any]

#: An error may quote a name from the request, which can be of any length.
_MAX_CHARACTERS = 500


class ApiError(Exception):
    """`param` names the field of the request that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param and param[:_MAX_CHARACTERS], status, code

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = f"`{self.param}`: {self}" if self.param else str(self)
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
