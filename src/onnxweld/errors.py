"""The exceptions that onnxweld raises for expected failures."""


class OnnxweldError(Exception):
    """An error that the user can act on. Its message is one line that names the cause."""


class NoPaddingToSkipError(OnnxweldError):
    """Raised if `--skip-padding` cannot apply to a model. It may still apply to other components of the source."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, truncated to 200 characters."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def format_error(error: BaseException) -> str:
    """Return the complete message of a library's `error` on one line, for use in an OnnxweldError."""
    message = " ".join(str(error).split())
    if isinstance(error, KeyError):  # its message is only the key
        return f"missing key {message}"
    return message or type(error).__name__
