"""Guest egress through the gateway, against the simulated internet of the test bed."""

import hashlib
import signal
import subprocess
import zipfile

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException

from agentenv.addresses import GATEWAY_ADDRESS, GUEST_ADDRESS
from tests.workloads import is_command_successful, run_command
from tools.testbed import harness
from tools.testbed.internet import NODE_ADDRESS, OTHER_WEB_ADDRESS, PRIVATE_ADDRESSES, WEB_ADDRESS

WEB_ONLY_POLICY = {"deny_out": [ALL_TRAFFIC], "allow_out": [WEB_ADDRESS]}
CURL_COMMAND = "curl -sS --max-time 20"
WEB_ECHO_ENDPOINT = f"{WEB_ADDRESS}/7"
OTHER_ECHO_ENDPOINT = f"{OTHER_WEB_ADDRESS}/7"


def list_reachable_endpoints(sandbox, *endpoints):
    """Return the `endpoints`, each written as HOST/PORT, to which the guest can connect."""
    script = """for endpoint in $ENDPOINTS; do
        (: </dev/tcp/$endpoint) 2>/dev/null && echo $endpoint
    done; true"""
    return run_command(sandbox, script, envs={"ENDPOINTS": " ".join(endpoints)}).split()


def list_reachable_echo_endpoints(sandbox):
    return list_reachable_endpoints(sandbox, WEB_ECHO_ENDPOINT, OTHER_ECHO_ENDPOINT)


def can_echo_over_udp(sandbox, host, size_bytes=5):
    send_script = f"exec 3<>/dev/udp/{host}/7; head -c {size_bytes} /bin/ls > /tmp/sent"
    send_script += "; cat /tmp/sent >&3"
    receive_script = "timeout 2 dd bs=64k count=1 status=none <&3 | cmp /tmp/sent"
    return is_command_successful(sandbox, f"{send_script}; {receive_script}")


def start_echo_connection(sandbox, host):
    """Start a command that connects to the echo server, and exits when the connection closes."""
    script = f"exec 3<>/dev/tcp/{host}/7; echo hello >&3; head -n1 <&3; cat <&3 2>&1; true"
    handle = sandbox.commands.run(script, background=True)
    assert next(iter(handle))[0] == "hello\n"
    return handle


def start_http_connection(sandbox, address, hostname):
    """Start a command that sends one HTTP request, and exits when the connection closes."""
    request = rf"GET / HTTP/1.1\r\nHost: {hostname}\r\n\r\n"
    script = f"exec 3<>/dev/tcp/{address}/80; printf '{request}' >&3; cat <&3 2>&1; true"
    handle = sandbox.commands.run(script, background=True)
    assert "200" in next(iter(handle))[0]
    return handle


@pytest.mark.portable
def test_guest_can_use_dns_tcp_udp_and_icmp(internet, sandbox):
    output = run_command(sandbox, f"{CURL_COMMAND} web.test other.test:8080")
    assert output == WEB_ADDRESS + OTHER_WEB_ADDRESS
    assert can_echo_over_udp(sandbox, WEB_ADDRESS, size_bytes=9000)
    assert is_command_successful(sandbox, f"sudo ping -c 1 -W 9 -s 3000 {WEB_ADDRESS}")
    assert not is_command_successful(sandbox, "getent hosts nowhere.test")


@pytest.mark.slow
def test_guest_observes_closed_ports_unreachable_hosts_and_resets(internet, sandbox):
    open_endpoint = f"{WEB_ADDRESS}/80"
    assert list_reachable_endpoints(sandbox, open_endpoint, f"{WEB_ADDRESS}/81") == [open_endpoint]
    assert not is_command_successful(sandbox, "sudo ping -c 1 -W 0.3 198.51.100.99")
    output = run_command(sandbox, f"{CURL_COMMAND} {WEB_ADDRESS}/reset 2>&1; true")
    assert "Connection reset" in output


@pytest.mark.slow
def test_large_dns_response_falls_back_to_tcp(internet, sandbox):
    assert run_command(sandbox, "getent ahostsv4 many.web.test | grep -c STREAM") == "101"


@pytest.mark.slow
def test_relay_preserves_bulk_data_in_both_directions_and_half_close(internet, sandbox):
    expected_digest = hashlib.md5(bytes(range(256)) * 4096 * 100).hexdigest()
    download_command = f"curl -sS {WEB_ADDRESS}/mebibytes/100"
    echo_command = f"socat -t 60 -b 262144 - tcp:{WEB_ADDRESS}:7"
    output = run_command(sandbox, f"{download_command} | {echo_command} | md5sum")
    assert output[:32] == expected_digest


@pytest.mark.slow
def test_pip_git_and_apt_can_download(internet, sandbox):
    package_directory = internet.document_root / "simple/sample"
    package_directory.mkdir(parents=True)
    with zipfile.ZipFile(package_directory / "sample-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("sample.py", "print('pip')")
        wheel.writestr("sample-1.dist-info/METADATA", "Name: sample\nVersion: 1")
        wheel.writestr("sample-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("sample-1.dist-info/RECORD", "")
    host_script = r"""
        git init -q repo; git -C repo -c user.name=a -c user.email=a@b commit -qm git --allow-empty
        git -C repo update-server-info
        mkdir -p deb/p/DEBIAN; cd deb; echo apt > p/from-apt
        printf '%s: %s\n' Package p Version 1 Architecture all Maintainer a Description b > Packages
        cp Packages p/DEBIAN/control; dpkg-deb -b p p.deb
        sum=$(sha256sum p.deb)
        printf 'Filename: p.deb\nSize: %s\nSHA256: %.64s\n' $(stat -c%s p.deb) "$sum" >> Packages
    """
    subprocess.run(["sh", "-ec", host_script], cwd=internet.document_root, check=True)
    sandbox.files.write("/ca.pem", internet.ca_certificate_pem)
    guest_script = """set -e
        pip install -q --cert /ca.pem -i https://pypi.web.test/simple sample; python -m sample
        GIT_SSL_CAINFO=/ca.pem git clone -q https://git.web.test/repo/.git
        git -C repo log --format=%s
        echo 'deb [trusted=yes] http://apt.web.test/deb ./' > /etc/apt/sources.list
        (apt-get update && apt-get install p) > /dev/null; cat /from-apt
    """
    output = run_command(sandbox, guest_script, user="root", timeout=240)
    assert output.split() == ["pip", "git", "apt"]


@pytest.mark.slow
@pytest.mark.portable
def test_host_private_ranges_and_other_sandboxes_are_unreachable(internet, node, host_port):
    sandbox = Sandbox.create(network={"allow_out": [ALL_TRAFFIC, *PRIVATE_ADDRESSES, NODE_ADDRESS]})
    other_sandbox = Sandbox.create()
    other_sandbox.commands.run("socat tcp-listen:8080,fork exec:true", background=True)
    guest_endpoint = f"{GUEST_ADDRESS}/8080"
    harness.wait_until(lambda: list_reachable_endpoints(other_sandbox, guest_endpoint))
    endpoints = [f"{address}/80" for address in PRIVATE_ADDRESSES]
    endpoints += ["private.web.test/80", guest_endpoint]
    for port in host_port, node.http.base_url.port, 1:
        endpoints += [f"{NODE_ADDRESS}/{port}", f"{GATEWAY_ADDRESS}/{port}"]
    assert list_reachable_endpoints(sandbox, *endpoints) == []
    assert not can_echo_over_udp(sandbox, PRIVATE_ADDRESSES[0])
    assert not is_command_successful(sandbox, f"sudo ping -c 1 -W 0.3 {NODE_ADDRESS}")
    assert {host for host, _ in internet.contacted_addresses} <= {harness.RESOLVER_ADDRESS}


@pytest.mark.slow
def test_network_allow_permits_ranges_but_host_only_by_exact_address(
    internet, start_node, host_port
):
    allowed_endpoint = f"{PRIVATE_ADDRESSES[0]}/80"
    host_endpoint = f"{NODE_ADDRESS}/{host_port}"
    endpoints = allowed_endpoint, f"{PRIVATE_ADDRESSES[1]}/80", host_endpoint
    start_node(network_allow="10.9.0.0/16, 198.51.100.0/24")
    assert list_reachable_endpoints(Sandbox.create(), *endpoints) == [allowed_endpoint]
    assert list_reachable_endpoints(Sandbox.create(allow_internet_access=False), *endpoints) == []
    start_node(network_allow=NODE_ADDRESS)
    assert list_reachable_endpoints(Sandbox.create(), *endpoints) == [host_endpoint]


@pytest.mark.slow
def test_disabled_internet_access_blocks_all_traffic_including_dns(internet, node):
    sandbox = Sandbox.create(allow_internet_access=False)
    endpoints = f"{WEB_ADDRESS}/80", "web.test/80", f"{harness.RESOLVER_ADDRESS}/53"
    assert list_reachable_endpoints(sandbox, *endpoints) == []
    assert not is_command_successful(sandbox, "RES_OPTIONS=use-vc getent hosts web.test")
    run_command(sandbox, f"echo data > /dev/udp/{WEB_ADDRESS}/7")
    assert not is_command_successful(sandbox, f"sudo ping -c 1 -W 0.3 {WEB_ADDRESS}")
    assert internet.dns_queries == internet.contacted_addresses == []
    assert sandbox.get_info().allow_internet_access is False


@pytest.mark.parametrize(
    ("network", "expected_endpoints"),
    [
        pytest.param({"deny_out": ["203.0.113.0/24"]}, [WEB_ECHO_ENDPOINT], id="denied_range"),
        pytest.param(
            {"deny_out": [ALL_TRAFFIC, OTHER_WEB_ADDRESS], "allow_out": [OTHER_WEB_ADDRESS]},
            [OTHER_ECHO_ENDPOINT],
            id="allowed_and_denied",
        ),
        pytest.param(
            {"allow_out": [WEB_ADDRESS]},
            [WEB_ECHO_ENDPOINT, OTHER_ECHO_ENDPOINT],
            id="allowlist_only",
        ),
    ],
)
def test_allowlist_overrides_denylist_and_default_is_allow(
    internet, node, network, expected_endpoints
):
    sandbox = Sandbox.create(network=network)
    assert list_reachable_echo_endpoints(sandbox) == expected_endpoints
    assert sandbox.get_info().network == network


@pytest.mark.slow
@pytest.mark.portable
def test_domain_rule_matches_host_header_and_sni_and_uses_resolved_address(internet, node):
    sandbox = Sandbox.create(network={"deny_out": [ALL_TRAFFIC], "allow_out": ["*.WEB.test"]})
    output = run_command(sandbox, f"{CURL_COMMAND} -k a.b.web.test https://a.web.test")
    assert output == WEB_ADDRESS * 2
    output = run_command(sandbox, f"{CURL_COMMAND} -H 'Host: a.web.test' {OTHER_WEB_ADDRESS}")
    assert output == WEB_ADDRESS
    assert set(internet.dns_queries) == {"a.b.web.test.", "a.web.test."}
    internet.contacted_addresses.clear()
    denied_urls = f"""
        web.test other.test a.web.test:8080 {WEB_ADDRESS} https://{WEB_ADDRESS} private.web.test
        --connect-to ::{WEB_ADDRESS}: https://web.test http://notweb.test
    """
    output = run_command(sandbox, "curl -sk --max-time 20 $ARGS; true", envs={"ARGS": denied_urls})
    assert output == ""
    assert {host for host, _ in internet.contacted_addresses} <= {harness.RESOLVER_ADDRESS}


@pytest.mark.portable
def test_policy_update_resets_only_denied_connections(internet, sandbox):
    allowed_handle = start_echo_connection(sandbox, WEB_ADDRESS)
    denied_handle = start_echo_connection(sandbox, OTHER_WEB_ADDRESS)
    sandbox.update_network(WEB_ONLY_POLICY)
    assert "reset by peer" in denied_handle.wait().stdout
    assert [process.pid for process in sandbox.commands.list()] == [allowed_handle.pid]
    sandbox.update_network({"allow_internet_access": False})
    assert "reset by peer" in allowed_handle.wait().stdout
    sandbox.update_network({})
    assert list_reachable_endpoints(sandbox, OTHER_ECHO_ENDPOINT)


@pytest.mark.slow
def test_policy_update_checks_http_connection_by_upstream_address(internet, sandbox):
    address_routed_handle = start_http_connection(sandbox, OTHER_WEB_ADDRESS, "other.test")
    sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["other.test"]})
    assert "reset by peer" in address_routed_handle.wait().stdout
    hostname_routed_handle = start_http_connection(sandbox, WEB_ADDRESS, "other.test")
    sandbox.update_network({"deny_out": [OTHER_WEB_ADDRESS]})
    assert "reset by peer" in hostname_routed_handle.wait().stdout


@pytest.mark.slow
@pytest.mark.portable
def test_pause_and_fork_preserve_policy_and_reset_stale_connections(internet, sandbox):
    sandbox.update_network(WEB_ONLY_POLICY)
    handle = start_echo_connection(sandbox, WEB_ADDRESS)
    (child,) = sandbox.fork()
    assert "reset by peer" in child.commands.connect(handle.pid).wait().stdout
    assert [process.pid for process in sandbox.commands.list()] == [handle.pid]
    sandbox.pause()
    sandbox.connect()
    assert "reset by peer" in sandbox.commands.connect(handle.pid).wait().stdout
    assert list_reachable_echo_endpoints(sandbox) == [WEB_ECHO_ENDPOINT]
    assert list_reachable_echo_endpoints(child) == [WEB_ECHO_ENDPOINT]


@pytest.mark.slow
def test_egress_works_behind_docker_style_firewall_without_host_changes(internet, start_node):
    def read_host_network_state():
        script = "nft list ruleset; ip -br address; ip route; cat /proc/sys/net/ipv4/ip_forward"
        return subprocess.check_output(script, shell=True)

    rules_by_hook = {"forward": "policy drop;", "input": 'iifname != { "lo", "uplink" } drop;'}
    chains = "".join(
        f"chain {hook} {{ type filter hook {hook} priority 0; {rules} }}; "
        for hook, rules in rules_by_hook.items()
    )
    subprocess.run(["nft", f"table ip filter {{ {chains} }}"], check=True)
    try:
        initial_state = read_host_network_state()
        node = start_node()
        sandbox = Sandbox.create()
        assert run_command(sandbox, f"{CURL_COMMAND} web.test") == WEB_ADDRESS
        assert read_host_network_state() == initial_state
        sandbox.update_network(WEB_ONLY_POLICY)
        node.restart(signal.SIGKILL)
        assert list_reachable_echo_endpoints(sandbox.connect()) == [WEB_ECHO_ENDPOINT]
    finally:
        subprocess.run(["nft", "delete table ip filter"], check=True)


@pytest.mark.slow
def test_guest_connection_count_is_limited(internet, sandbox):
    script = f"""python3 -c 'if True:
        import socket
        sockets = []
        try:
            while len(sockets) < 2100:
                sockets.append(socket.create_connection(("{WEB_ADDRESS}", 7)))
        except ConnectionRefusedError:
            print(len(sockets))'
    """
    connection_count = run_command(sandbox, script, timeout=200)
    assert connection_count == "2048", "this test needs `ulimit -Hn` of 20000 or more"
    harness.wait_until(lambda: list_reachable_endpoints(sandbox, WEB_ECHO_ENDPOINT))


def test_invalid_policy_update_keeps_previous_policy(internet, node):
    sandbox = Sandbox.create(network=WEB_ONLY_POLICY)
    with pytest.raises(SandboxException, match=r"400: a domain in allowOut needs 0\.0\.0\.0/0"):
        sandbox.update_network({"allow_out": ["web.test"]})
    assert sandbox.get_info().network == WEB_ONLY_POLICY
