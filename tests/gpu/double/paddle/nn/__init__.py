from paddle.nn import functional  # noqa: F401
