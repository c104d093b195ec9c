import pytest

from capkit.secret_scan import find_secrets


@pytest.mark.parametrize("text", ["auth: swordfish", '{"auth": "swordfish"}', "REDIS_AUTH=swordfish"])
def test_find_secrets_word_assigned_to_auth_is_found(text):
    assert {text[span.start : span.end] for span in find_secrets(text)} == {"swordfish"}


@pytest.mark.parametrize("text", ["auth: oauth2", "auth: disabled", "auth: refactor the login form"])
def test_find_secrets_auth_method_or_prose_is_not_found(text):
    assert find_secrets(text) == []
