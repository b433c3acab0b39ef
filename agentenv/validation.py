"""Parsing of untrusted JSON, and strict conversion of JSON or TOML data to attrs classes."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Annotated, Any, get_args, get_origin

import attrs
import cattrs
import cattrs.preconf.json
from cattrs.v import format_exception

from agentenv.errors import InvalidArgumentError

MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 250_000
_MAX_ERROR_LENGTH = 2000
_ESCAPED_SURROGATE_PATTERN = re.compile(rb"\\u[dD][89a-fA-F]")
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
_NON_BRACKET_BYTES = bytes(set(range(256)).difference(b"[]{}"))
_DESCRIPTIONS_BY_TYPE: dict[type, str] = {str: "a string", int: "an integer", bool: "true or false"}


def _check_json_limits(data: bytes) -> None:
    """Raise `ValueError` if `data` has too many values or is nested too deeply.

    This runs before parsing, because a few megabytes of brackets expand to hundreds of megabytes
    of lists.
    """
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(without_escapes.split(b'"', 4 * MAX_JSON_VALUES)[::2])
    if sum(map(outside_strings.count, b",[{")) > MAX_JSON_VALUES:
        raise ValueError(f"the document is over the limit of {MAX_JSON_VALUES} values")
    brackets = outside_strings.translate(None, _NON_BRACKET_BYTES)
    depth_changes = (1 if bracket in b"[{" else -1 for bracket in brackets[: 2 * MAX_JSON_VALUES])
    if max(accumulate(depth_changes), default=0) > MAX_JSON_DEPTH:
        raise ValueError(f"the document is over the limit of {MAX_JSON_DEPTH} levels of nesting")


def parse_json(data: bytes, object_hook: Callable[[Any], Any] | None = None) -> Any:
    """Parse untrusted JSON. Lone surrogates, which UTF-8 cannot encode, become U+FFFD.

    Raises:
        ValueError: `data` is malformed, or exceeds `MAX_JSON_DEPTH` or `MAX_JSON_VALUES`.
    """
    may_exceed_limits = (
        data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH
        or data.count(b",") > MAX_JSON_VALUES - MAX_JSON_DEPTH
    )
    if may_exceed_limits:
        _check_json_limits(data)
    text = data.decode().removeprefix("\ufeff")
    if _ESCAPED_SURROGATE_PATTERN.search(data):
        text = _SURROGATE_PATTERN.sub("\ufffd", json.dumps(json.loads(text), ensure_ascii=False))
    return json.loads(text, object_hook=object_hook)


def _make_exact_type_hook(expected_type: type) -> Callable[[object, object], object]:
    def check_type(value: object, _: object) -> object:
        if type(value) is not expected_type:
            raise InvalidArgumentError(f"expected {_DESCRIPTIONS_BY_TYPE[expected_type]}")
        return value

    return check_type


def _make_tuple_hook(item_type: type) -> Callable[[object, object], object]:
    check_item_type = _make_exact_type_hook(item_type)

    def structure_tuple(values: object, _: object) -> object:
        if not isinstance(values, list | tuple):
            raise InvalidArgumentError("expected a list")
        return tuple(check_item_type(value, item_type) for value in values)

    return structure_tuple


def _make_collection_hook(type_hint: Any, converter: cattrs.Converter) -> Callable[[Any, Any], Any]:
    """Return a hook that stops at the first invalid item of a list or dict.

    The default hook of cattrs would accumulate one exception for every invalid item.
    """
    collection_type = get_origin(type_hint)
    item_type = get_args(type_hint)[-1]

    def structure_items(items: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
        for index_or_key, item in items:
            try:
                yield converter.structure(item, item_type)
            except Exception as error:
                error.add_note(cattrs.errors.IterableValidationNote("", index_or_key, item_type))
                raise cattrs.IterableValidationError("", [error], type_hint) from None

    def structure_collection(values: Any, _: object) -> object:
        if collection_type is list and isinstance(values, list):
            return list(structure_items(enumerate(values)))
        if collection_type is dict and isinstance(values, dict):
            return dict(zip(values, structure_items(values.items()), strict=True))
        raise InvalidArgumentError(
            "expected a list" if collection_type is list else "expected an object"
        )

    return structure_collection


def _is_json_collection(type_hint: Any) -> bool:
    origin = get_origin(type_hint)
    return origin is list or (origin is dict and get_args(type_hint)[0] is str)


def _format_validation_error(error: BaseException, expected_type: type | None) -> str:
    if isinstance(error, InvalidArgumentError):
        return str(error)
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        return "unknown key " + ", ".join(sorted(map(repr, error.extra_fields)))
    return format_exception(error, expected_type)


def make_strict_converter(*, forbid_extra_keys: bool = True) -> cattrs.preconf.json.JsonConverter:
    """Return a converter that does not coerce types and, by default, rejects unknown keys."""
    converter = cattrs.preconf.json.make_converter(forbid_extra_keys=forbid_extra_keys)
    for scalar_type in _DESCRIPTIONS_BY_TYPE:
        converter.register_structure_hook(scalar_type, _make_exact_type_hook(scalar_type))
    # The default tuple hook would accept a string as a sequence of characters.
    converter.register_structure_hook_func(
        lambda type_hint: type_hint == tuple[str, ...], _make_tuple_hook(str)
    )
    converter.register_structure_hook_func(
        lambda type_hint: type_hint == tuple[int, ...], _make_tuple_hook(int)
    )
    converter.register_structure_hook_factory(_is_json_collection, _make_collection_hook)
    return converter


def json_key(name: str) -> object:
    """Declare a field's stored or wire key: `token: Annotated[str, json_key("token")]`.

    The Python attribute can then be renamed without a change of format.
    """
    return cattrs.override(rename=name)


def _find_json_key(field: attrs.Attribute[Any]) -> str | None:
    return get_args(field.type)[1].rename if get_origin(field.type) is Annotated else None


def get_json_key(field: attrs.Attribute[Any]) -> str:
    """Return the key that `json_key` declares for `field`, or raise `TypeError` if it has none."""
    if (key := _find_json_key(field)) is None:
        raise TypeError(f"field {field.name!r} is serialized, so it must declare a json_key")
    return key


def require_json_keys[C: cattrs.Converter](converter: C) -> C:
    """Make `converter` raise `TypeError` for an attrs class with a field that has no `json_key`."""

    def check_class(cls: type[Any]) -> type[Any]:
        for field in attrs.fields(cls):
            get_json_key(field)
        return cls

    converter.register_structure_hook_factory(
        attrs.has, lambda cls: converter.gen_structure_attrs_fromdict(check_class(cls))
    )
    converter.register_unstructure_hook_factory(
        attrs.has, lambda cls: converter.gen_unstructure_attrs_fromdict(check_class(cls))
    )
    return converter


def _use_json_keys_in_notes(error: BaseException) -> None:
    """Replace the attribute names in the cattrs notes of `error` with their JSON keys."""
    if isinstance(error, cattrs.ClassValidationError):
        for _, note in error.group_exceptions()[0]:
            note.name = _find_json_key(attrs.fields_dict(error.cl)[note.name]) or note.name
    if isinstance(error, BaseExceptionGroup):
        for child in error.exceptions:
            _use_json_keys_in_notes(child)


def structure_object[T](
    converter: cattrs.Converter, data: Any, target_type: type[T], source_name: str
) -> T:
    """Convert the dictionary `data` to an instance of `target_type`.

    Raises:
        InvalidArgumentError: `data` is invalid. The message starts with `source_name`, and has the
            path of each invalid field.
    """
    if not isinstance(data, dict):
        raise InvalidArgumentError(f"{source_name}: expected an object")
    try:
        return converter.structure(data, target_type)
    except (cattrs.BaseValidationError, cattrs.ForbiddenExtraKeysError) as error:
        _use_json_keys_in_notes(error)
        messages = cattrs.transform_error(error, path="", format_exception=_format_validation_error)
        details = "; ".join(
            message.replace(" @ .", " at ").removesuffix(" @ ") for message in messages
        )
        raise InvalidArgumentError(f"{source_name}: {details[:_MAX_ERROR_LENGTH]}") from None


def make_range_validator(minimum: int, maximum: int) -> Callable[[object, Any, Any], None]:
    """Return an attrs validator that accepts None, or `minimum` to `maximum` inclusive."""

    def validate_range(_: object, field: Any, value: Any) -> None:
        if value is not None and not minimum <= value <= maximum:
            key = _find_json_key(field) or field.name
            raise InvalidArgumentError(f"{key} must be from {minimum} to {maximum}, not {value}")

    return validate_range


def make_choice_validator(*choices: str) -> Callable[[object, Any, str], None]:
    """Return an attrs validator that accepts only one of `choices`."""

    def validate_choice(_: object, field: Any, value: str) -> None:
        if value not in choices:
            raise InvalidArgumentError(
                f"{field.name} must be one of {', '.join(choices)}, not {value!r}"
            )

    return validate_choice
