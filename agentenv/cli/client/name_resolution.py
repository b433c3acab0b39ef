"""Resolution of ID prefixes and names to sandboxes and templates, and their shell completion."""

from collections.abc import Callable, Iterable, Iterator

import click
from click.shell_completion import CompletionItem

from agentenv.cli.client.http_client import ApiResponseError, NodeClient
from agentenv.errors import AgentEnvError, InvalidArgumentError, NotFoundError

_SANDBOX_ID_LENGTH = 21
_MIN_TEMPLATE_PREFIX_LENGTH = 4  # A shorter, mistyped name could match an ID by accident.
_MAX_LISTED_MATCHES = 5
_COMPLETION_TIMEOUT_SECONDS = 2

ShellCompleter = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def _match_unique_prefix(resource_type: str, prefix: str, ids: Iterable[str], hint: str) -> str:
    matches = sorted(candidate for candidate in ids if prefix and candidate.startswith(prefix))
    if not matches:
        raise NotFoundError(f"{resource_type} '{prefix}' not found; {hint}")
    if len(matches) > 1:
        examples = ", ".join(matches[:_MAX_LISTED_MATCHES])
        if len(matches) > _MAX_LISTED_MATCHES:
            examples += ", ..."
        raise InvalidArgumentError(
            f"{len(matches)} IDs begin with '{prefix}' ({examples}); use a longer prefix"
        )
    return matches[0]


def resolve_sandbox_ids(client: NodeClient, id_prefixes: Iterable[str]) -> list[str]:
    """Return the full ID for each of `id_prefixes`, in order and without duplicates.

    Raise `NotFoundError` if a prefix matches no sandbox, and `InvalidArgumentError` if it matches
    several. A full ID is not checked, so that a later request gets the node's own error, which
    includes the reason for the sandbox's termination.
    """
    id_prefixes = list(id_prefixes)
    id_by_prefix = {}
    if partial_ids := [prefix for prefix in id_prefixes if len(prefix) < _SANDBOX_ID_LENGTH]:
        existing_ids = [sandbox["sandboxID"] for sandbox in client.get_all_pages("v2", "sandboxes")]
        hint = "list sandboxes with `agentenv ls`"
        id_by_prefix = {
            prefix: _match_unique_prefix("sandbox", prefix, existing_ids, hint)
            for prefix in partial_ids
        }
    return list(dict.fromkeys(id_by_prefix.get(prefix, prefix) for prefix in id_prefixes))


def resolve_sandbox_id(client: NodeClient, id_prefix: str) -> str:
    """Return the full ID for one prefix. The errors are those of `resolve_sandbox_ids`."""
    return resolve_sandbox_ids(client, [id_prefix])[0]


def resolve_template(client: NodeClient, reference: str) -> str:
    """Return `reference` with an ID prefix expanded to the full ID, and any `:TAG` preserved.

    An exact name takes precedence over an ID prefix.
    """
    name, colon, tag = reference.partition(":")
    try:
        if name:
            client.get("v2", "templates", name)
            return reference
    except ApiResponseError as error:
        if error.status != 404:
            raise
    may_be_id_prefix = len(name) >= _MIN_TEMPLATE_PREFIX_LENGTH
    templates = client.get_all_pages("v2", "templates") if may_be_id_prefix else []
    template_id = _match_unique_prefix(
        "template",
        name,
        (template["templateID"] for template in templates),
        hint="list templates with `agentenv template ls`, or create one with `agentenv pull IMAGE`",
    )
    return template_id + colon + tag


def _make_completer(
    iterate_candidates: Callable[[NodeClient], Iterable[tuple[str, str]]],
) -> ShellCompleter:
    """Return a completer for the (value, description) pairs that `iterate_candidates` yields."""

    def complete_prefix(_: click.Context, __: click.Parameter, prefix: str) -> list[CompletionItem]:
        try:
            client = NodeClient(timeout_seconds=_COMPLETION_TIMEOUT_SECONDS)
            candidates = list(iterate_candidates(client))
        except AgentEnvError, OSError:  # An error message would corrupt the line being edited.
            return []
        return [
            CompletionItem(value, help=description)
            for value, description in candidates
            if value.startswith(prefix)
        ]

    return complete_prefix


def make_sandbox_completer(state: str | None = None) -> ShellCompleter:
    """Return a completer for the IDs of sandboxes in `state`, or of all sandboxes if it is None."""

    def iterate_sandboxes(client: NodeClient) -> Iterator[tuple[str, str]]:
        for sandbox in client.get_all_pages("v2", "sandboxes", state=state):
            yield sandbox["sandboxID"], sandbox["state"]

    return _make_completer(iterate_sandboxes)


@_make_completer
def complete_template(client: NodeClient) -> Iterator[tuple[str, str]]:
    """Complete a template's name, or its ID if it has no name."""
    for template in client.get_all_pages("v2", "templates"):
        yield (template["aliases"] or [template["templateID"]])[0], template["buildStatus"]
