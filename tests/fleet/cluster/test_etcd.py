"""Classification of etcd's errors. Callers retry a `ServiceUnavailableError`, and no other."""

from contextlib import aclosing

import httpx
import pytest

from agentenv import config
from agentenv.errors import InvalidArgumentError, ServiceUnavailableError, StorageError
from agentenv.fleet.cluster.etcd import AmbiguousCommitError, EtcdClient
from tests.images.registry_proxies import open_http_server
from tools.testbed.cluster import build_etcd_command, open_server_process

ETCD_URL = "http://127.0.0.1:2579"
MIB = 1 << 20


@pytest.fixture
async def etcd(tmp_path):
    command = [*build_etcd_command(tmp_path / "etcd", ETCD_URL), f"--quota-backend-bytes={4 * MIB}"]
    with open_server_process(
        command, tmp_path / "etcd.log", lambda: httpx.get(f"{ETCD_URL}/health").is_success
    ):
        async with aclosing(EtcdClient(config.FleetConfig(etcd=(ETCD_URL,)), tmp_path)) as client:
            yield client


async def test_only_retryable_errors_are_service_unavailable(etcd):
    for size_bytes, message in (7 * MIB // 4, "request is too large"), (3 * MIB, "larger than max"):
        with pytest.raises(InvalidArgumentError, match=f"message size limit.*{message}"):
            await etcd.commit_changes({"key": "x" * size_bytes})
    with pytest.raises(StorageError, match="too many operations") as exception_info:
        await etcd.commit_changes({f"key{index}": "x" for index in range(200)})
    assert not isinstance(exception_info.value, ServiceUnavailableError)

    with pytest.raises(ServiceUnavailableError, match="future revision"):
        await etcd.scan_prefix("prefix/", str, revision=1000)
    with pytest.raises(ServiceUnavailableError, match="lease not found"):
        await etcd.commit_changes({"key": "x"}, lease_id="1")
    with pytest.raises(ServiceUnavailableError, match="database space exceeded"):
        for index in range(100):
            await etcd.commit_changes({f"key{index}": "x" * MIB})


async def test_commit_is_ambiguous_only_if_request_was_sent(tmp_path):
    response = 503, {}, b'{"message": "etcdserver: request timed out"}'
    with open_http_server(lambda _: response) as address:
        fleet_config = config.FleetConfig(etcd=(f"http://{address}",))
        async with aclosing(EtcdClient(fleet_config, tmp_path)) as etcd:
            with pytest.raises(AmbiguousCommitError):
                await etcd.commit_changes({"key": "x"})
    async with aclosing(EtcdClient(fleet_config, tmp_path)) as etcd:
        with pytest.raises(ServiceUnavailableError) as exception_info:
            await etcd.commit_changes({"key": "x"})
    assert not isinstance(exception_info.value, AmbiguousCommitError)


@pytest.mark.parametrize("status_code", [403, 502])
async def test_public_message_omits_endpoint_and_proxy_error_page(tmp_path, status_code):
    response = status_code, {}, b"upstream 192.0.2.7:2379 failed"
    with open_http_server(lambda _: response) as address:
        fleet_config = config.FleetConfig(etcd=(f"http://{address}",))
        async with aclosing(EtcdClient(fleet_config, tmp_path)) as etcd:
            with pytest.raises(ServiceUnavailableError, match=r"192\.0\.2\.7") as exception_info:
                await etcd.get_item("key", str)
    assert "192.0.2.7" not in exception_info.value.public_message
    assert address not in exception_info.value.public_message
