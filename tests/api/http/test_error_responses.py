"""Tests the mapping from exceptions to error bodies."""

from agentenv.api.http import error_responses
from agentenv.errors import ServiceUnavailableError


def test_data_plane_omits_internal_addresses_that_control_plane_shows():
    error = ServiceUnavailableError("etcd at http://192.0.2.1", public_message="etcd")
    status, body = error_responses.make_gateway_error_body(error, None)
    assert (status, body["message"]) == (503, "etcd")
    status, body = error_responses.make_control_error_body(error)
    assert (status, body["message"]) == (503, "etcd at http://192.0.2.1")
