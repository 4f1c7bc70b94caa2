from tests.support.fixtures import anyio_backend, loaded, model, upstream

__all__ = ["anyio_backend", "loaded", "model", "upstream"]
