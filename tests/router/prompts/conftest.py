import pytest


@pytest.fixture(scope="session")
def smol(tokenizer):
    """SmolLM3's own tokenizer and template. The template writes neither calls nor reasoning."""
    from tests.router.prompts.support import Subject

    return Subject(tokenizer)
