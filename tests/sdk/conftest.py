import pytest

import opserve


@pytest.fixture(params=["graph", "eager"])
def mode(request, client):
    with client, opserve.context(mode=request.param):
        yield request.param


@pytest.fixture
def sent_requests(client, monkeypatch):
    """Record the requests that the client sends during the test, except for lease renewals."""
    requests = []
    monkeypatch.setattr(
        client.state, "response_hooks", [lambda request, _: requests.append(request)]
    )
    with client:
        yield requests
