"""The error for a user's mistake."""


class UserError(ValueError):
    """Names the file, line or flag at fault and the remedy. Scripts print it without a traceback."""
