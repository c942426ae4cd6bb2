"""The exception for invalid input, and the conversion of any exception to a message for the user."""


class InputError(Exception):
    """The input cannot be processed. The message is one line with the cause, and no path or patient identifier."""


def format_error_message(error: BaseException) -> str:
    """Return one line that describes `error`. Callers may append a hint.

    The text of a library's exception is omitted, because it may contain a path or a DICOM tag value.
    """
    match error:
        case InputError():
            return str(error)
        case OSError():
            return f"A file could not be read or written: {error.strerror or 'unknown cause'}."
        case MemoryError():
            return "There is not enough memory; crop the scan to the spine."
        case ImportError(name=str(module_name)):
            return f"The Python package {module_name.partition('.')[0]} is missing or damaged."
        case _:
            return f"SpineSynth failed with an unexpected {type(error).__name__}."
