import socket
from unittest import mock

import pytest
from multidict import CIMultiDict

from codescout_jax.errors import CodeScoutError
from codescout_jax.runtime.listening import bind, has_key


def test_a_port_accepts_nobody_until_it_is_served_and_then_cant_be_taken():
    words = {"who": "The test", "cure": "Try another."}
    with bind("127.0.0.1", 0, **words) as bound:
        host, port = bound.getsockname()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((host, port))
        bound.listen()
        with pytest.raises(CodeScoutError, match=f"The test can't listen on .*:{port}: .*another"):
            bind(host, port, **words)


@pytest.mark.parametrize(
    ("headers", "is_let_in"),
    [
        ({"Authorization": "Bearer first"}, True),
        ({"Authorization": "bearer  clé "}, True),
        ({"Authorization": "Bearer other", "X-Api-Key": "first"}, True),
        ({"Authorization": "Bearer firs"}, False),
        ({"Authorization": "Basic first"}, False),
        ({"Authorization": "Bearer \udcff", "X-Api-Key": ""}, False),
        ({}, False),
    ],
)
def test_a_key_comes_as_a_bearer_token_or_in_x_api_key(headers, is_let_in):
    request = mock.Mock(headers=CIMultiDict(headers))
    assert has_key(request, ["first", "clé"]) == is_let_in
