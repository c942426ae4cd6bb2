import errno

import pytest

from SpineSynthLib.errors import InputError, format_error_message


@pytest.mark.parametrize(
    ("error", "expected_text"),
    [
        (InputError("The image is blank."), "The image is blank."),
        (OSError(errno.ENOSPC, "No space left", "/scans/Doe"), "No space left"),
        (OSError("/scans/Doe"), "unknown cause"),
        (MemoryError("Doe"), "not enough memory"),
        (ImportError("/home/Doe/torch", name="torch._C"), "package torch is"),
        (ImportError("/home/Doe/torch"), "ImportError"),
        (KeyError("Doe^Jane"), "KeyError"),
    ],
)
def test_format_error_message_gives_cause_without_library_text(error, expected_text):
    message = format_error_message(error)
    assert expected_text in message
    assert "Doe" not in message
