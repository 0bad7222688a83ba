"""The exception for invalid user input."""


class CfimgError(ValueError):
    """Invalid input. The message is one line that names the cause and the fix."""


def require(condition: object, message: str) -> None:
    """Raise `CfimgError(message)` unless the condition holds."""
    if not condition:
        raise CfimgError(message)


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's exception, for use inside a one-line message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
