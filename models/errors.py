"""The error that a bad config, folder or input raises."""


class ModelError(ValueError):
    """A mistake in a model's config, files or input. Scripts print it without a traceback."""


def require_known_format(where: object, kind: str, version: float, newest: int) -> None:
    if version > newest:
        raise ModelError(f"{where} has {kind} format {version}, from a newer longzoo; upgrade to open it")
