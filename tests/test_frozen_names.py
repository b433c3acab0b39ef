"""Names that stored data, other nodes, old guests or users' programs depend on.

`frozen_names.txt` lists them, without any Python identifier. Add a line for a new name. Changing
or removing a line needs a migration, or an upgrade step in CHANGELOG.md.
"""

import ast
import importlib
import inspect
import pkgutil
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Union, get_args, get_origin

import attrs
import click
import pytest
from e2b import Sandbox
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.parser import text_string_to_metric_families

import agentenv
from agentenv import telemetry, validation
from agentenv.cli import main
from agentenv.cli.commands import options
from agentenv.config import Config
from agentenv.guest import protocol
from agentenv.state_directory import StateDirectory
from agentenv.storage.database.records import RecordTable

SOURCE_DIRECTORY = Path(agentenv.__file__).parent


def assert_names_unchanged(category, actual_names):
    lines = Path(__file__).with_name("frozen_names.txt").read_text().splitlines()
    expected_lines = [line for line in lines if line.startswith(f"{category} ")]
    actual_lines = {f"{category} {name}" for name in actual_names}
    assert actual_lines == set(expected_lines)
    assert expected_lines


def iterate_classes():
    for _, module_name, _ in pkgutil.walk_packages(agentenv.__path__, "agentenv."):
        if not module_name.startswith(("agentenv.__main__", "agentenv.interpreter")):
            for member in vars(importlib.import_module(module_name)).values():
                if inspect.isclass(member) and member.__module__ == module_name:
                    yield member


def iterate_syntax_nodes(directory):
    for path in directory.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def describe_type(hint):
    """Return the JSON type of `hint`. An attrs class is "object", and has a separate line."""
    if get_origin(hint) is Union:
        return "|".join(map(describe_type, get_args(hint))).replace("NoneType", "null")
    if arguments := get_args(hint):
        return f"{get_origin(hint).__name__}[{','.join(map(describe_type, arguments))}]"
    if attrs.has(hint):
        return "object"
    if hasattr(hint, "_fields"):
        return f"tuple[{','.join(map(describe_type, hint.__annotations__.values()))}]"
    if inspect.isclass(hint) and issubclass(hint, StrEnum):
        return "enum"
    return "..." if hint is ... else hint.__name__


def iterate_json_objects():
    for cls in filter(attrs.has, iterate_classes()):
        fields = attrs.fields(cls)
        if any(get_origin(field.type) is Annotated for field in fields):
            hints_by_key = {
                validation.get_json_key(field): get_args(field.type)[0] for field in fields
            }
            yield " ".join(
                f"{key}:{describe_type(hints_by_key[key])}" for key in sorted(hints_by_key)
            )


def iterate_enum_values():
    for cls in iterate_classes():
        if issubclass(cls, StrEnum):
            yield " ".join(sorted(cls))


def iterate_guest_messages():
    for message_type, (name, keys) in protocol.MESSAGE_FORMATS.items():
        assert len(keys) == len(message_type._fields)
        yield " ".join([name, *keys])


def iterate_table_kinds_and_label_values():
    """Yield the table kinds, and the values of the `operation` and `phase` labels."""
    labels_by_callee = {
        RecordTable.__name__: "table",
        telemetry.measure_operation.__name__: "operation",
        telemetry.measure_phase.__name__: "phase",
    }
    for node in iterate_syntax_nodes(SOURCE_DIRECTORY):
        if not isinstance(node, ast.Call):
            continue
        callee_name = ast.unparse(node.func).rpartition(".")[2]
        if label := labels_by_callee.get(callee_name):
            constants = (child for child in ast.walk(node) if isinstance(child, ast.Constant))
            yield from (f"{label} {constant.value}" for constant in constants)


def iterate_routes():
    for node in iterate_syntax_nodes(SOURCE_DIRECTORY / "api"):
        if isinstance(node, ast.Constant) and re.fullmatch(r"[A-Z]+ /\S*", str(node.value)):
            yield re.sub("<.*?>", "*", node.value)


def iterate_cli_names(command=main.root_group, path="agentenv"):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{path} {flag}" for flag in [*parameter.opts, *parameter.secondary_opts])
    for name in {*options._COMMAND_BY_ALIAS, *getattr(command, "commands", ())}:
        if isinstance(command, click.Group) and (child := command.get_command(None, name)):
            is_alias = name not in command.commands
            child_path = f"{path} {name}"
            yield from [child_path] if is_alias else iterate_cli_names(child, child_path)


def iterate_config_keys():
    for section, table in attrs.asdict(Config()).items():
        yield from (f"{section}.{key}" for key in table)


def iterate_metric_labels():
    for metric in vars(telemetry).values():
        if isinstance(metric, MetricWrapperBase):
            yield " ".join([metric.describe()[0].name, *metric._labelnames])


def iterate_state_paths():
    state_directory = StateDirectory(SOURCE_DIRECTORY)
    for name, _ in inspect.getmembers(StateDirectory, lambda member: isinstance(member, property)):
        value = getattr(state_directory, name)
        if isinstance(value, Path) and value.is_relative_to(state_directory.path):
            yield value.relative_to(state_directory.path)


@pytest.mark.parametrize(
    ("category", "iterate_names"),
    [
        ("json", iterate_json_objects),
        ("enum", iterate_enum_values),
        ("guest", iterate_guest_messages),
        ("string", iterate_table_kinds_and_label_values),
        ("route", iterate_routes),
        ("cli", iterate_cli_names),
        ("config", iterate_config_keys),
        ("labels", iterate_metric_labels),
        ("path", iterate_state_paths),
    ],
)
def test_declared_names_are_unchanged(category, iterate_names):
    assert_names_unchanged(category, iterate_names())


def iterate_key_paths(document, prefix=""):
    if isinstance(document, list):
        for item in document:
            yield from iterate_key_paths(item, prefix)
    elif isinstance(document, dict):
        for key, value in document.items():
            yield prefix + key
            if key != "latencies":  # The keys of `latencies` depend on which operations have run.
                yield from iterate_key_paths(value, f"{prefix}{key}.")


def test_response_fields_and_metric_names_are_unchanged(node):
    sandbox = Sandbox.create(network={"deny_out": ["192.0.2.1"], "allow_public_traffic": False})
    sandbox.create_snapshot(name="frozen")
    sandbox.fork()
    sandbox.pause()
    paths = "/health /nodes /overview /v2/sandboxes /snapshots /templates".split()
    paths += ["/v2/templates/frozen", "/sandboxes/*", "/sandboxes/*/tree", "/sandboxes/*/logs"]
    field_lists = []
    for path in paths:
        response = node.http.get(path.replace("*", sandbox.sandbox_id)).raise_for_status()
        field_lists.append(" ".join([path, *sorted(set(iterate_key_paths(response.json())))]))
    assert_names_unchanged("response", field_lists)
    families = text_string_to_metric_families(node.http.get("/metrics").text)
    metric_names = [family.name for family in families if "agentenv" in family.name]
    assert_names_unchanged("metric", metric_names)
