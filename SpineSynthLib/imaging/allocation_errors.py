"""Recognition of failed memory allocations, which torch and ITK raise as `RuntimeError`."""

ALLOCATION_ERROR_TEXTS = ("DefaultCPUAllocator", "Failed to allocate memory", "bad_alloc", "bad allocation")


def is_allocation_error(error: BaseException) -> bool:
    """Return whether `error` is a `RuntimeError` that reports exhausted CPU memory."""
    return isinstance(error, RuntimeError) and any(text in str(error) for text in ALLOCATION_ERROR_TEXTS)
