"""`Idempotency-Key` on the control plane: a request runs once, and a retry gets its response.

A key is locked while its request runs, and is released if the request fails. In a fleet, the etcd
key `receipts/KEY` names the node that owns the key, and other nodes query that node.

A create stores its key atomically with its sandbox. Any other request first stores a pending
response, so a crash during the request leads to `OutcomeUnknownError` and never to a second run.
"""

import hashlib
import json
import math
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import trio
from attrs import evolve
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv.api.control import request_models, response_models
from agentenv.api.http import error_responses, quart_adapter
from agentenv.api.http.quart_adapter import request
from agentenv.errors import (
    IdempotencyMismatchError,
    InvalidArgumentError,
    OutcomeUnknownError,
    ServiceUnavailableError,
    StorageError,
)
from agentenv.fleet.cluster.etcd import AmbiguousCommitError, EtcdItem
from agentenv.fleet.cluster.etcd_schema import EtcdKey
from agentenv.fleet.cluster.peer_client import PeerConnectError
from agentenv.fleet.service import FleetService
from agentenv.sandbox.idempotency import RESPONSE_RETENTION_SECONDS, StoredResponse
from agentenv.sandbox.manager import MAX_FORK_COUNT, SandboxManager
from agentenv.sandbox.record import IdempotencyKey
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.state_machine import SandboxStatus
from agentenv.storage.database.records import converter

IDEMPOTENCY_KEY_HEADER = "Idempotency-Key"
_OWNER_QUERY_TIMEOUT_SECONDS = 3600
_LEASE_REUSE_SECONDS = 3600

type RouteHandler = Callable[..., Awaitable[Response]]


class IdempotencyPolicy(Enum):
    """How a mutating route handles `Idempotency-Key`."""

    REPLAY = auto()
    """Run the handler once, and store its response for retries."""
    REPLAY_UNLESS_INHERITED = auto()
    """Act as `REPLAY`, but ignore the key of a request that returned the sandbox `<sandbox_id>`.

    The SDKs' sandbox objects resend the headers of the request that returned them. That key
    identifies the earlier request, and must not prevent a pause or a kill.
    """
    IN_HANDLER = auto()
    """Let the handler call `IdempotencyCoordinator` itself, for example after placement."""
    REJECT = auto()
    """Reject the header, because the request or the response is a stream, which is not stored."""


def parse_idempotency_key(request_json: Any) -> IdempotencyKey | None:
    """Return the current request's key, with a digest of its method, path and `request_json`.

    Return None if the request has no key. Raise `InvalidArgumentError` if the key is malformed.
    """
    if (key := request.headers.get(IDEMPOTENCY_KEY_HEADER)) is None:
        return None
    if not re.fullmatch(r"[a-z0-9-]{1,255}", key):
        raise InvalidArgumentError(
            f"{IDEMPOTENCY_KEY_HEADER} must have 1 to 255 lowercase letters, digits or hyphens"
        )
    # The digests in existing sandbox records were computed without the method for POST requests.
    route = request.path if request.method == "POST" else f"{request.method} {request.path}"
    canonical_request = json.dumps([route, request_json], sort_keys=True)
    return IdempotencyKey(key, hashlib.sha256(canonical_request.encode()).hexdigest())


def derive_idempotency_key(
    idempotency_key: IdempotencyKey | None, suffix: object
) -> IdempotencyKey | None:
    """Return the key `KEY/suffix` for one part of a request, or None if the request has no key.

    A derived key cannot collide with a client's key, which never contains a slash.
    """
    return idempotency_key and IdempotencyKey(
        f"{idempotency_key.value}/{suffix}", idempotency_key.request_digest
    )


def encode_for_peer(result: Sandbox | StoredResponse) -> dict[str, object]:
    """Serialize the `result` of an idempotency key for another node."""
    if isinstance(result, StoredResponse):
        return {"digest": result.request_digest, "response": converter.unstructure(result)}
    assert result.record.idempotency_key
    return {
        "digest": result.record.idempotency_key.request_digest,
        "sandbox": response_models.serialize_with_tokens(result),
    }


def _decode_from_peer(key: str, encoded_result: Any) -> StoredResponse:
    if "response" in encoded_result:
        return converter.structure(encoded_result["response"], StoredResponse)
    return StoredResponse(
        id=key,
        request_digest=encoded_result["digest"],
        expires_at=math.inf,
        status_code=201,
        body=json.dumps(encoded_result["sandbox"]),
    )


def _convert_to_stored_response(key: str, result: Sandbox | StoredResponse) -> StoredResponse:
    return _decode_from_peer(key, encode_for_peer(result))


class IdempotencyCoordinator:
    """Runs the request of each idempotency key at most once, on one node or across a fleet."""

    def __init__(self, sandbox_manager: SandboxManager, fleet: FleetService | None) -> None:
        self._sandbox_manager = sandbox_manager
        self._idempotency_store = sandbox_manager.idempotency_store
        self._fleet = fleet
        self._lease_id = ""
        self._lease_reuse_deadline = -math.inf

    async def apply_policy(
        self, policy: IdempotencyPolicy, handler: RouteHandler, /, **path_parameters: str
    ) -> Response:
        """Call `handler` with `path_parameters`, and apply `policy` to the request's key."""
        if (key := request.headers.get(IDEMPOTENCY_KEY_HEADER)) is None:
            return await handler(**path_parameters)
        if policy is IdempotencyPolicy.REJECT:
            raise InvalidArgumentError(
                f"{IDEMPOTENCY_KEY_HEADER} is not supported on this route, which is safe to retry"
            )
        ignores_inherited_key = policy is IdempotencyPolicy.REPLAY_UNLESS_INHERITED
        if ignores_inherited_key and self._is_key_inherited(key, path_parameters["sandbox_id"]):
            return await handler(**path_parameters)
        idempotency_key = parse_idempotency_key(await request_models.read_json())
        try:
            return await self.respond_once(idempotency_key, partial(handler, **path_parameters))
        except IdempotencyMismatchError:
            if ignores_inherited_key:
                # The SDK object of a killed sandbox expects a 404, and not a 409.
                self._sandbox_manager.require_sandbox(path_parameters["sandbox_id"])
            raise

    def _is_key_inherited(self, key: str, sandbox_id: str) -> bool:
        """Return whether the request with `key` returned the sandbox, as create and connect do."""
        sandbox = self._sandbox_manager.get_sandbox(sandbox_id)
        result = self._idempotency_store.get_result(key)
        if not sandbox:
            return False
        creation_key = sandbox.record.idempotency_key
        if creation_key and creation_key.value.partition("/")[0] == key:
            return True
        if not isinstance(result, StoredResponse):
            return False
        response_json = json.loads(result.body or "null")
        return isinstance(response_json, dict) and response_json.get("sandboxID") == sandbox_id

    async def create_once(
        self,
        idempotency_key: IdempotencyKey | None,
        create_sandbox: Callable[[IdempotencyKey | None], Awaitable[Sandbox]],
    ) -> Sandbox | response_models.JsonObject:
        """Call `create_sandbox`, unless a sandbox with `idempotency_key` exists.

        Return the sandbox itself if `idempotency_key` is None, and otherwise its serialized form.

        Raises:
            IdempotencyMismatchError: The key was used with a different request.
        """
        if not idempotency_key:
            return await create_sandbox(None)
        key = idempotency_key.value

        async def create_and_register_sandbox() -> StoredResponse:
            sandbox = await create_sandbox(idempotency_key)
            if sandbox.status is not SandboxStatus.ENDED:
                self._idempotency_store.add_sandbox(key, sandbox)
            return _convert_to_stored_response(key, sandbox)

        response = await self._run_once(idempotency_key, create_and_register_sandbox)
        return dict(json.loads(response.body))

    async def check_batch_key(self, idempotency_key: IdempotencyKey) -> None:
        """Raise `IdempotencyMismatchError` if a different request has used a batch's key.

        Call this before any sandbox of the batch is created.
        """
        for index in range(MAX_FORK_COUNT):
            key = f"{idempotency_key.value}/{index}"
            if result := self._idempotency_store.get_result(key):
                response = _convert_to_stored_response(key, result)
                idempotency_key.check_digest(response.request_digest)
        for key in idempotency_key.value, f"{idempotency_key.value}/0":
            await self._check_digest(key, idempotency_key)

    async def respond_once(
        self, idempotency_key: IdempotencyKey | None, handler: RouteHandler
    ) -> Response:
        """Call `handler`, or return the stored response if `idempotency_key` has one.

        With a key, `handler` runs to completion even if the client disconnects.

        Raises:
            IdempotencyMismatchError: The key was used with a different request.
            OutcomeUnknownError: The first request with the key was interrupted.
        """
        if not idempotency_key:
            return await handler()
        future = Future[StoredResponse]()
        finished = trio.Event()

        async def run_detached() -> None:
            pending_response = StoredResponse(
                id=idempotency_key.value,
                request_digest=idempotency_key.request_digest,
                expires_at=time.time() + RESPONSE_RETENTION_SECONDS,
            )
            execute_request = partial(self._execute_and_store_response, pending_response, handler)
            try:
                future.set_result(
                    await self._run_once(idempotency_key, execute_request, pending_response)
                )
            except Exception as error:
                future.set_exception(error)
            finished.set()

        # A duplicate request waits in its own task, so that its client's disconnect cancels it.
        await self._idempotency_store.wait_until_unlocked(idempotency_key.value)
        self._sandbox_manager.nursery.start_soon(run_detached)
        await finished.wait()
        response = future.result()
        return TrioResponse(response.body, response.status_code, content_type="application/json")

    async def _run_once(
        self,
        idempotency_key: IdempotencyKey,
        execute_request: Callable[[], Awaitable[StoredResponse]],
        pending_response: StoredResponse | None = None,
    ) -> StoredResponse:
        """Return the key's earlier response, or else claim the key and call `execute_request`."""
        key = idempotency_key.value
        await self._idempotency_store.wait_until_unlocked(key)
        if result := self._idempotency_store.get_result(key):
            response = _convert_to_stored_response(key, result)
        else:
            with self._idempotency_store.lock_key(key):
                if "/" not in key:  # A batch stores only derived keys, so check its first one.
                    await self._check_digest(f"{key}/0", idempotency_key)
                try:
                    earlier_response = await self._claim_key(key, pending_response)
                    response = earlier_response or await execute_request()
                except BaseException:
                    self._release_key(key)
                    raise
        idempotency_key.check_digest(response.request_digest)
        if response.status_code is None:
            raise OutcomeUnknownError(
                f"the first request with this {IDEMPOTENCY_KEY_HEADER} was interrupted and may "
                "have taken effect; check its result, and use a new key to retry it"
            )
        return response

    async def _execute_and_store_response(
        self, pending_response: StoredResponse, handler: RouteHandler
    ) -> StoredResponse:
        """Call `handler`, and store its response.

        The stored response stays pending after a cancellation or an ambiguous etcd commit.
        """
        try:
            await self._idempotency_store.put_response(pending_response).wait()
            http_response = await handler()
        except AmbiguousCommitError:
            raise
        except Exception:
            await self._idempotency_store.delete_response(pending_response.id).attempted.wait()
            raise
        finally:
            self._evict_responses()
        body = (await http_response.get_data(as_text=False)).decode()
        response = evolve(pending_response, status_code=http_response.status_code, body=body)
        commit = self._idempotency_store.put_response(response)
        self._evict_responses()
        if self._fleet:
            # Peers read this replica only if this node is unreachable.
            with suppress(StorageError):
                await self._commit_with_lease(
                    self._fleet, {f"{EtcdKey.IDEMPOTENCY_RESPONSE}{response.id}": response}
                )
        await commit.attempted.wait()
        return response

    def _evict_responses(self) -> None:
        for key in self._idempotency_store.evict_responses():
            self._release_key(key)

    async def _check_digest(self, stored_key: str, request_key: IdempotencyKey) -> None:
        """Raise `IdempotencyMismatchError` if `stored_key` has a result of a different request."""
        if result := self._idempotency_store.get_result(stored_key):
            request_key.check_digest(_convert_to_stored_response(stored_key, result).request_digest)
        elif fleet := self._fleet:
            owner_item = await fleet.etcd.get_item(f"{EtcdKey.IDEMPOTENCY_OWNER}{stored_key}", str)
            if response := await _fetch_response_from_owner(fleet, stored_key, owner_item):
                request_key.check_digest(response.request_digest)

    async def _claim_key(
        self, key: str, pending_response: StoredResponse | None
    ) -> StoredResponse | None:
        """Make this node the owner of `key` in the fleet, or return the key's earlier response."""
        fleet = self._fleet
        if not fleet:
            return None
        owner_etcd_key = f"{EtcdKey.IDEMPOTENCY_OWNER}{key}"
        changes = {
            owner_etcd_key: fleet.membership.node_id,
            f"{EtcdKey.IDEMPOTENCY_RESPONSE}{key}": pending_response,
        }
        while True:
            owner_item = await fleet.etcd.get_item(owner_etcd_key, str)
            if response := await _fetch_response_from_owner(fleet, key, owner_item):
                return response
            expected_revisions = {owner_etcd_key: owner_item.revision if owner_item else 0}
            if pending_response:
                revision = await self._commit_with_lease(fleet, changes, expected_revisions)
            else:
                revision = await fleet.etcd.commit_changes(changes, expected_revisions)
            if revision:
                return None

    def _release_key(self, key: str) -> None:
        """Delete `key` from etcd in the background, unless this node then has a result for it."""
        if self._fleet:
            self._fleet.ownership.release_idempotency_key(key)

    async def _commit_with_lease(
        self,
        fleet: FleetService,
        changes: dict[str, Any],
        expected_revisions: dict[str, int] | None = None,
    ) -> int | None:
        """Commit `changes` under a lease, so that they expire even if this node is down."""
        if trio.current_time() > self._lease_reuse_deadline:
            self._lease_id = await fleet.etcd.grant_lease(
                RESPONSE_RETENTION_SECONDS + _LEASE_REUSE_SECONDS
            )
            self._lease_reuse_deadline = trio.current_time() + _LEASE_REUSE_SECONDS
        try:
            return await fleet.etcd.commit_changes(
                changes, expected_revisions or {}, lease_id=self._lease_id
            )
        except ServiceUnavailableError:
            self._lease_reuse_deadline = -math.inf  # etcd may have lost the lease.
            raise


async def find_replicated_response(fleet: FleetService, key: str) -> StoredResponse | None:
    """Return etcd's replica of the response for `key`, or None if it is absent or has expired."""
    item = await fleet.etcd.get_item(f"{EtcdKey.IDEMPOTENCY_RESPONSE}{key}", StoredResponse)
    return item.value if item and not item.value.is_expired else None


async def _fetch_response_from_owner(
    fleet: FleetService, key: str, owner_item: EtcdItem[str] | None
) -> StoredResponse | None:
    """Return the response for `key` if a peer owns the key, and otherwise None.

    The owner responds once no request with `key` is running. If it is down, etcd's replica is used.
    """
    if not owner_item or owner_item.value == fleet.membership.node_id:
        return None
    owner_id = owner_item.value
    if not await fleet.membership.get_member(owner_id):
        return await find_replicated_response(fleet, key)
    try:
        peer_response = await fleet.peer_client.send_request(
            owner_id, f"GET /fleet/receipts/{key}", timeout_seconds=_OWNER_QUERY_TIMEOUT_SECONDS
        )
        encoded_result = peer_response.parse_json()
        return _decode_from_peer(key, encoded_result) if encoded_result else None
    except PeerConnectError as error:
        replica = await find_replicated_response(fleet, key)
        if replica and replica.status_code:
            return replica
        cause = await fleet.membership.diagnose_unreachable_node(
            owner_id, error, f"the result of that {IDEMPOTENCY_KEY_HEADER}"
        )
        if isinstance(cause, ServiceUnavailableError):
            raise cause from None
        # Recovery reassigns the failed node's sandboxes together with their idempotency keys.
        await fleet.maintenance.fail_over_down_nodes_now()
        return replica


class ControlApp(quart_adapter.StreamingApp):
    """The control plane's app, in which every mutating route has an `IdempotencyPolicy`."""

    def __init__(self, idempotency: IdempotencyCoordinator) -> None:
        super().__init__(error_responses.make_control_plane_response)
        self.idempotency = idempotency

    def add_route(
        self,
        route: str,
        handler: RouteHandler,
        policy: IdempotencyPolicy = IdempotencyPolicy.REPLAY,
    ) -> None:
        """Register `handler` for `route`, given as "METHOD /path". GET routes ignore `policy`."""
        if not route.startswith("GET ") and policy is not IdempotencyPolicy.IN_HANDLER:
            handler = partial(self.idempotency.apply_policy, policy, handler)
        super().add_route(route, handler)
