"""The error that a bad config, folder or input raises."""


class ModelError(ValueError):
    """A mistake in a model's config, files or input. Scripts print it without a traceback."""
