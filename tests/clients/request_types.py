"""Reads the control plane's request types from the installed Python and JavaScript SDKs.

A type is represented by its samples: JSON values that set every field, one for each variant.
"""

import datetime
import enum
import importlib
import inspect
import pkgutil
import re
import typing
from itertools import chain
from typing import NamedTuple

import attrs
from e2b.api.client import api, models, types


class SdkRoute(NamedTuple):
    """One route that an SDK declares."""

    method: str
    path: str
    query_names: list[str]
    sample_bodies: list[dict]


def combine_fields(samples_by_field):
    """Return enough objects to include every sample of every field."""
    object_count = max(map(len, samples_by_field.values()), default=1)
    return [
        {name: samples[index % len(samples)] for name, samples in samples_by_field.items()}
        for index in range(object_count)
    ]


def generate_python_samples(type_hint):
    """Return JSON values that cover every field and variant of the SDK's `type_hint`."""
    arguments = typing.get_args(type_hint)
    if type_hint in (types.Unset, type(None)):
        return []
    if typing.get_origin(type_hint) is typing.Union:
        return [*chain.from_iterable(map(generate_python_samples, arguments))]
    if typing.get_origin(type_hint) is list:
        return [[sample] for sample in generate_python_samples(arguments[0])]
    if typing.get_origin(type_hint) is dict:
        return [{"key": sample} for sample in generate_python_samples(arguments[1])]
    if isinstance(type_hint, enum.EnumType):
        return [member.value for member in type_hint]
    if not attrs.has(type_hint):
        return [{str: "x", int: 1, bool: True, typing.Any: "x", datetime.datetime: "x"}[type_hint]]
    hints = typing.get_type_hints(type_hint, localns=vars(models))
    additional_properties_hint = hints.pop("additional_properties", None)
    if not hints:
        return generate_python_samples(additional_properties_hint)
    # `from_dict` reads the fields in the order of their declaration.
    json_names = re.findall(r'\bd\.pop\(\s*"(\w+)"', inspect.getsource(type_hint.from_dict))
    samples = map(generate_python_samples, hints.values())
    return combine_fields(dict(zip(json_names, samples, strict=True)))


def read_python_routes():
    """Return an `SdkRoute` for each endpoint of the Python SDK's generated client."""
    routes = []
    for module in pkgutil.walk_packages(api.__path__, f"{api.__name__}."):
        if not module.ispkg:
            get_request_kwargs = importlib.import_module(module.name)._get_kwargs
            source = inspect.getsource(get_request_kwargs)
            body_type = get_request_kwargs.__annotations__.get("body")
            method, path = re.search(r'"method": "(\w+)",\s+"url": f?"(.*?)"', source).groups()
            bodies = generate_python_samples(body_type) if body_type else []
            query_names = re.findall(r'params\["(\w+)"\]', source)
            routes.append(SdkRoute(method.upper(), path, query_names, bodies))
    # The generated client does not declare the value types of these two maps.
    for body in chain.from_iterable(route.sample_bodies for route in routes):
        body |= {name: {"key": "x"} for name in ("metadata", "envVars") if name in body}
    return routes


class TypeScriptParser:
    """Parses one interface that openapi-typescript has generated, into (type, value) nodes."""

    def __init__(self, source, interface_name):
        text = re.search(rf"^interface {interface_name} (\{{.*?^\}})", source, re.M | re.S)[1]
        tokens = re.findall(r'/\*.*?\*/|"[^"]*"|[\w$]+|\S', text, re.S)
        self._tokens = [token for token in reversed(tokens) if not token.startswith("/*")]
        """The remaining tokens, with the next one last."""

    def _accept_token(self, token):
        """Consume the next token if it is `token`, and return whether it was."""
        if not self._tokens or self._tokens[-1] != token:
            return False
        self._tokens.pop()
        return True

    def _expect_tokens(self, *tokens):
        for token in tokens:
            assert self._accept_token(token), (token, self._tokens[-10:][::-1])

    def parse_type(self):
        """Consume one type expression, and return its node."""
        node = self._parse_operand()
        for operator in "&|":
            if self._accept_token(operator):
                return operator, [node, self.parse_type()]
        return node

    def _parse_operand(self):
        if self._accept_token("{"):
            node = "object", self._parse_members()
        elif self._accept_token("("):
            node = self.parse_type()
            self._expect_tokens(")")
        elif self._accept_token("Record"):
            self._expect_tokens("<", "string", ",")
            node = "object", {"key": self.parse_type()}
            self._expect_tokens(">")
        else:
            node = "name", self._tokens.pop()
        while self._accept_token("["):
            if self._accept_token("]"):
                node = "array", node
            else:
                node = "index", (node, self._tokens.pop().strip('"'))
                self._expect_tokens("]")
        return node

    def _parse_members(self):
        members = {}
        while not self._accept_token("}"):
            self._accept_token("readonly")
            if self._accept_token("["):
                name = "key"
                self._tokens.pop()
                self._expect_tokens(":", "string", "]")
            else:
                name = self._tokens.pop().strip('"')
            self._accept_token("?")
            self._expect_tokens(":")
            members[name] = self.parse_type()
            self._expect_tokens(";")
        return members


def read_javascript_routes(declarations):
    """Return an `SdkRoute` for each endpoint in `declarations`, the text of `index.d.ts`."""

    def resolve_reference(node):
        if node == ("name", "components"):
            return components
        if node[0] == "index":
            container_node, member_name = node[1]
            _, members = resolve_reference(container_node)
            return resolve_reference(members[member_name])
        return node

    def get_members(node):
        node_type, value = resolve_reference(node)
        return value if node_type == "object" else {}

    def generate_samples(node):
        match resolve_reference(node):
            case "object", members:
                return combine_fields(
                    {name: generate_samples(member) for name, member in members.items()}
                )
            case "array", item:
                return [[sample] for sample in generate_samples(item)]
            case "|", variants:
                return [*chain.from_iterable(map(generate_samples, variants))]
            case "name", "null":
                return []
            case "name", name if name.startswith('"'):
                return [name.strip('"')]
            case "name", name:
                return [{"string": "x", "number": 1, "boolean": True, "unknown": "x"}[name]]
        raise AssertionError(f"unsupported type: {node}")

    components = TypeScriptParser(declarations, "components").parse_type()
    routes = []
    paths_node = TypeScriptParser(declarations, "paths").parse_type()
    for path, path_node in get_members(paths_node).items():
        for method, node in get_members(path_node).items():
            if method != "parameters" and (operation := get_members(node)):
                query = get_members(get_members(operation["parameters"])["query"])
                content = get_members(operation["requestBody"]).get("content")
                body = content and get_members(content)["application/json"]
                bodies = generate_samples(body) if body else []
                routes.append(SdkRoute(method.upper(), path, list(query), bodies))
    return routes
