"""Loading and validation of `config.toml` and of its environment overrides."""

import json
import tomllib

import attrs
import pytest

from agentenv.config import Config, load_config
from agentenv.errors import InvalidArgumentError
from tools.testbed.harness import REPOSITORY_ROOT

FLEET_TOML = f"""
api.key = '{"k" * 32}'
store.url = 's3://b'
[fleet]
etcd = 'http://a:1, http://b:2'
""".encode()


def load_config_from_bytes(directory, file_content, **environment):
    path = directory / "config.toml"
    path.write_bytes(file_content)
    return load_config(path, environment)


def test_example_file_lists_every_setting_with_its_default():
    example_settings = tomllib.loads((REPOSITORY_ROOT / "config.toml").read_text())
    default_settings = json.loads(json.dumps(attrs.asdict(Config())))  # Tuples become lists.
    assert example_settings == default_settings


def test_environment_variable_overrides_file(tmp_path):
    environment = {"AGENTENV_BASE_MEMORY_MB": "1024", "AGENTENV_HOME": "/", "OTHER": "x"}
    config = load_config_from_bytes(tmp_path, b"[base]\nmemory_mb = 300\ncpus = 2", **environment)
    assert (config.base.memory_mb, config.base.cpus) == (1024, 2)


def test_secret_from_environment_is_loaded_and_omitted_from_repr(tmp_path):
    config = load_config_from_bytes(
        tmp_path, FLEET_TOML + b"user = 'u'", AGENTENV_FLEET_PASSWORD="secret"
    )
    assert config.fleet.etcd == ("http://a:1", "http://b:2")
    assert config.fleet.password == "secret"
    assert "'secret" not in repr(config)


def test_file_with_byte_order_mark_and_crlf_is_accepted(tmp_path):
    config = load_config_from_bytes(tmp_path, b"\xef\xbb\xbf[pool]\r\nready = 9\r\n")
    assert config.pool.ready == 9


@pytest.mark.parametrize(
    ("file_content", "environment", "expected_message"),
    [
        (b"[pool]\nredy = 1", {}, "unknown key 'redy' at pool"),
        (b"[Pool]\nready = 1", {}, "unknown key 'Pool'"),
        (b"ready = 1", {}, "unknown key 'ready'"),
        (b"[pool]\nready = true", {}, "expected an integer at pool.ready"),
        (b"[pool]\nready = -1", {}, "ready must be from 0"),
        (b"[api]\nlisten = '8000'", {}, "HOST:PORT"),
        (b"[api]\ndomain = 'https://a.test'", {}, "without a scheme or port"),
        (b"[network]\nallow = '10.0.0.0/8'", {}, "expected a list at network.allow"),
        (b"", {"AGENTENV_NETWORK_ALLOW": "10.0.0.0/8,mirror"}, "not 'mirror'"),
        (b"[api]\nkey = 'short'", {}, "at least 32"),
        (b"[store]\nurl = 's3://b/p'", {}, "all three of"),
        (b"[store]\nurl = '/srv/store'", {}, "file:///DIRECTORY"),
        (b"[fleet]\netcd = 'etcd:2379'", {}, "each entry of etcd must be an http"),
        (FLEET_TOML + b"authority = 'ca.pem'", {}, "require https URLs"),
        (FLEET_TOML, {"AGENTENV_STORE_SECRET_KEY": "x"}, "must be set together"),
        (b"[pool", {}, "config.toml"),
        ("[pool]".encode("utf-16"), {}, "utf-8"),
        (b"", {"AGENTENV_POOL_REDY": "1"}, "AGENTENV_POOL_REDY: there is no setting pool.redy"),
        (b"", {"AGENTENV_POOL_READY": "many"}, "AGENTENV_POOL_READY: expected an integer"),
    ],
)
def test_invalid_setting_is_rejected_with_cause(
    tmp_path, file_content, environment, expected_message
):
    with pytest.raises(InvalidArgumentError, match=expected_message):
        load_config_from_bytes(tmp_path, file_content, **environment)
