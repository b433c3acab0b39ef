"""Errors that the peer client derives from other nodes' responses."""

import json

import pytest

from agentenv.errors import ServiceUnavailableError
from agentenv.fleet.cluster.peer_client import PeerResponse


def test_public_message_omits_peer_error_message():
    body = json.dumps({"message": "etcd cannot be reached at http://192.0.2.7:2379"}).encode()
    with pytest.raises(ServiceUnavailableError, match=r"192\.0\.2\.7") as exception_info:
        PeerResponse(503, {}, body).parse_json()
    assert exception_info.value.public_message == "another node responded with status 503"
