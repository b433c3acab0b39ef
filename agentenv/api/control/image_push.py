"""The route that pushes a template's disk to a registry. It extends E2B's API."""

import json
import math
from collections.abc import AsyncIterator
from typing import Annotated

import trio
from attrs import frozen
from quart import Response
from quart_trio.wrappers import TrioResponse

from agentenv.api.control import request_models
from agentenv.api.control.builds import RegistryAuthOptions
from agentenv.api.control.idempotency import ControlApp, IdempotencyPolicy
from agentenv.api.http import error_responses, quart_adapter
from agentenv.concurrency import run_in_thread
from agentenv.errors import InvalidArgumentError
from agentenv.images.push import ImagePusher
from agentenv.images.reference import ImageReference
from agentenv.images.registry import RegistryClient
from agentenv.storage.formats.manifest import Snapshot
from agentenv.templates.builder import TemplateBuilder
from agentenv.validation import json_key

_ProgressEvent = dict[str, str]


@frozen
class _PushImageRequest:
    image: Annotated[str, json_key("image")]
    registry_auth: Annotated[RegistryAuthOptions | None, json_key("registry")] = None


@frozen
class ImagePushRoutes:
    """Handles image pushes, each of which runs in `nursery` until its request ends."""

    builder: TemplateBuilder
    nursery: trio.Nursery

    def register_routes(self, app: ControlApp) -> None:
        """Add the push route to `app`."""
        app.add_route(
            "POST /templates/<reference>/push", self._push_image, IdempotencyPolicy.REJECT
        )

    async def _push_image(self, reference: str) -> Response:
        """Stream NDJSON events. Each has a `message`, and the last a `digest` or an `error`."""
        body = await request_models.read_model(_PushImageRequest)
        destination = ImageReference.from_string(body.image)
        if destination.has_digest:
            raise InvalidArgumentError(f"image must name a tag, not a digest: {body.image!r:.100}")
        credentials = body.registry_auth.credentials if body.registry_auth else None
        registry_clients = self.builder.image_resolver.registry_clients
        registry_client = registry_clients.create_push_client(destination, credentials)
        snapshot = await self.builder.catalog.resolve_snapshot(reference)
        send_channel, receive_channel = trio.open_memory_channel[_ProgressEvent](math.inf)
        cancel_scope = trio.CancelScope()
        quart_adapter.request.exit_stack.callback(cancel_scope.cancel)
        self.nursery.start_soon(
            self._run_push, snapshot, registry_client, send_channel, cancel_scope
        )
        return TrioResponse(_encode_ndjson(receive_channel), content_type="application/x-ndjson")

    async def _run_push(
        self,
        snapshot: Snapshot,
        registry_client: RegistryClient,
        send_channel: trio.MemorySendChannel[_ProgressEvent],
        cancel_scope: trio.CancelScope,
    ) -> None:
        def report_progress(message: str) -> None:
            trio.from_thread.run_sync(send_channel.send_nowait, {"message": message})

        store = self.builder.cache.store
        registry_clients = self.builder.image_resolver.registry_clients
        destination = registry_client.reference
        with send_channel, cancel_scope, store.reference_layers() as references:
            try:
                stage = await self.builder.build_vm_factory.create_stage_from_snapshot(
                    snapshot, references
                )
                pusher = ImagePusher(registry_clients, store, registry_client, report_progress)
                layers = [store.get_layer(name) for name in stage.disk_layers]
                digest = await run_in_thread(pusher.push_snapshot, snapshot, layers)
                send_channel.send_nowait({"message": f"Pushed {destination}", "digest": digest})
            except Exception as error:
                message = f"image '{destination}': {error_responses.describe_error(error).message}"
                send_channel.send_nowait({"message": message, "error": message})


async def _encode_ndjson(events: trio.MemoryReceiveChannel[_ProgressEvent]) -> AsyncIterator[bytes]:
    async for event in events:
        yield json.dumps(event).encode() + b"\n"
