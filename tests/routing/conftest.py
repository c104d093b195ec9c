from tests.support.routing import library  # noqa: F401
