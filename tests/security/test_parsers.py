"""Fuzzes the parsers of untrusted input, which may raise only the project's own exceptions."""

import json
import struct
import time
from contextlib import nullcontext, suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from agentenv import connect_framing, validation
from agentenv.api.control import request_models
from agentenv.api.http import request_parsing
from agentenv.errors import ImageError, InvalidArgumentError, StorageError
from agentenv.guest import protocol
from agentenv.images import manifests
from agentenv.storage.formats import lsmt, zfile
from tests.images.test_formats import ENCODED_DATA_BY_FORMAT, UNCOMPRESSED_DATA, make_blob
from tests.security.in_process_server import json_values
from tests.storage.formats.test_lsmt import SAMPLE_INDEX_ENTRIES, SAMPLE_LAYER_DATA

pytestmark = pytest.mark.slow

boundary_integers = st.sampled_from(
    [0, 1, 511, 512, 65536, 1 << 24, (1 << 32) - 1, 1 << 50, (1 << 64) - 1]
)
byte_patches = st.binary(min_size=1, max_size=8) | boundary_integers.map(struct.Struct("<Q").pack)


@st.composite
def corrupted_bytes(draw, data, record_offsets):
    """Draw `data` with patches in the records at `record_offsets`, and sometimes truncated."""
    corrupted = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.sampled_from(record_offsets)) + 4 * draw(st.integers(0, 24))
        patch = draw(byte_patches)
        corrupted[offset : offset + len(patch)] = patch
    truncated_length = draw(st.none() | st.none() | st.integers(0, len(corrupted)))
    return bytes(corrupted[:truncated_length])


def split_into_chunks(data, chunk_size):
    return (data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size))


def parse_reference_frames(data, header_format, is_valid_header):
    """Parse frames whose header ends with the payload's length.

    Returns the complete frames before the first invalid header, and the outcome: `complete`,
    `truncated` or `invalid`.
    """
    header = struct.Struct(header_format)
    frames = []
    while len(data) >= header.size:
        *fields, payload_length = header.unpack_from(data)
        if not is_valid_header(fields[0], payload_length):
            return frames, "invalid"
        frame_length = header.size + payload_length
        if len(data) < frame_length:
            break
        frames.append((*fields, data[header.size : frame_length]))
        data = data[frame_length:]
    return frames, "truncated" if data else "complete"


GUEST_FRAMES = protocol.encode_frame(protocol.FRAME_DATA, 1, b"abc") * 12
CONNECT_FRAMES = connect_framing.encode_frame(b"{ }") * 14


@given(corrupted_bytes(GUEST_FRAMES, [0]), st.integers(1, 50))
@example(GUEST_FRAMES, 5)
@example(GUEST_FRAMES + struct.pack("<BII", protocol.FRAME_NEW_SESSION, 1, 0), 1)
@example(
    GUEST_FRAMES + struct.pack("<BII", protocol.FRAME_DATA, 1, protocol.MAX_PAYLOAD_BYTES + 1), 1
)
def test_guest_decoder_matches_reference_parser(data, chunk_size):
    def is_valid_header(frame_kind, length):
        return frame_kind < protocol.FRAME_NEW_SESSION and length <= protocol.MAX_PAYLOAD_BYTES

    expected_frames, outcome = parse_reference_frames(data, "<BII", is_valid_header)
    decoder = protocol.FrameDecoder()
    decoder.feed(protocol.SESSION_MARKER)
    frames = []
    with pytest.raises(protocol.ProtocolError) if outcome == "invalid" else nullcontext():
        for chunk in split_into_chunks(data, chunk_size):
            frames += decoder.feed(chunk)
    # When `feed` raises, it returns none of the frames that its chunk completed.
    min_frame_size = len(protocol.encode_frame(protocol.FRAME_DATA, 1))
    max_lost_count = chunk_size // min_frame_size if outcome == "invalid" else 0
    assert frames == expected_frames[: len(frames)]
    assert len(frames) >= len(expected_frames) - max_lost_count


@given(corrupted_bytes(CONNECT_FRAMES, [0]), st.integers(1, 50))
@example(CONNECT_FRAMES, 3)
@example(CONNECT_FRAMES[:-1], 3)
@example(connect_framing.encode_frame(bytes(100)) + connect_framing.encode_frame(bytes(101)), 50)
def test_connect_decoder_matches_reference_parser(data, chunk_size):
    expected_frames, outcome = parse_reference_frames(
        data, ">BI", lambda flags, length: not flags and length <= 100
    )
    decoder = connect_framing.ConnectFrameDecoder(100)
    messages = []
    pattern = {"invalid": "at most 100 bytes", "truncated": "ends inside"}.get(outcome)
    with pytest.raises(InvalidArgumentError, match=pattern) if pattern else nullcontext():
        for chunk in split_into_chunks(data, chunk_size):
            messages.extend(decoder.feed(chunk))
        decoder.close()
    assert messages == [payload for _, payload in expected_frames]


def decode_index_entries(layer_bytes):
    return lsmt.decode_layer(len(layer_bytes), make_blob(layer_bytes).read_range, 1 << 20)[1]


@given(corrupted_bytes(SAMPLE_LAYER_DATA, [0, 5120, len(SAMPLE_LAYER_DATA) - 4096]))
@example(SAMPLE_LAYER_DATA[:5128] + struct.pack("<Q", 1 << 40) + SAMPLE_LAYER_DATA[5136:])
def test_corrupt_layer_is_never_read_out_of_bounds(data):
    with suppress(StorageError):
        for start_offset, end_offset, source_offset in decode_index_entries(data):
            length = end_offset - start_offset
            assert source_offset == lsmt.ZERO_FILL or source_offset + length <= len(data)


@given(st.integers(512, 5120 - 8), byte_patches)
def test_corruption_outside_metadata_preserves_layer_entries(offset, patch):
    data = SAMPLE_LAYER_DATA[:offset] + patch + SAMPLE_LAYER_DATA[offset + len(patch) :]
    assert decode_index_entries(data) == SAMPLE_INDEX_ENTRIES


def make_corrupted_blob_strategy(data):
    return corrupted_bytes(data, [0, 100, 512, 1024, len(data) - 600, len(data) - 512])


@given(st.sampled_from([*ENCODED_DATA_BY_FORMAT.values()]).flatmap(make_corrupted_blob_strategy))
@example(ENCODED_DATA_BY_FORMAT["zstd"])
@example(ENCODED_DATA_BY_FORMAT["lz4"])
@example(ENCODED_DATA_BY_FORMAT["tar"])
@example(ENCODED_DATA_BY_FORMAT["pax"])
def test_corrupt_zfile_is_never_read_out_of_bounds(data):
    is_intact = data in ENCODED_DATA_BY_FORMAT.values()
    with nullcontext() if is_intact else suppress(StorageError):
        blob = zfile.unwrap_blob(make_blob(data))
        content = blob.read_range(0, blob.size)
        assert len(content) == blob.size
        assert content == UNCOMPRESSED_DATA or not is_intact


@st.composite
def mutated_documents(draw, document):
    """Draw a copy of the JSON `document` in which one value, at any depth, is replaced."""
    if not isinstance(document, dict | list) or draw(st.integers(0, 5)) == 5:
        return draw(json_values)
    key = draw(st.sampled_from([*document] if isinstance(document, dict) else [0]))
    mutated = document.copy()
    mutated[key] = draw(mutated_documents(document[key]))
    return mutated


class FakeImageSource:
    """An image source that serves manifests and blobs from memory."""

    def __init__(self):
        self._blobs_by_digest = {}

    def add_document(self, document):
        """Store `document` as a JSON blob, and return its OCI descriptor."""
        data = json.dumps(document).encode()
        digest = manifests.compute_digest(data)
        self._blobs_by_digest[digest] = data
        platform = {"os": "linux", "architecture": "amd64"}
        return {"digest": digest, "size": len(data), "annotations": {"a": ""}, "platform": platform}

    def read_manifest(self, digest):
        return self._blobs_by_digest.get(digest, b"")

    def copy_blob(self, blob, file):
        file.write(self.read_manifest(blob.digest))


@given(st.sampled_from(["config", "manifest", "index"]), st.data())
@example(None, None)
def test_mutated_image_is_usable_or_rejected(mutated_role, data):
    """`mutated_role` selects the document to mutate. If it is None, the image is intact."""

    def add_document(role, document):
        if role == mutated_role:
            document = data.draw(mutated_documents(document))
        return source.add_document(document)

    source = FakeImageSource()
    runtime_fields = {"Env": ["A=b"], "User": "a", "Labels": {"a": "b"}}
    config = add_document(
        "config", {"os": "linux", "config": runtime_fields, "rootfs": {"diff_ids": ["a"]}}
    )
    manifest = add_document("manifest", {"config": config, "layers": [config]})
    index = add_document("index", {"manifests": [manifest]})
    with nullcontext() if mutated_role is None else suppress(ImageError):
        layers, image_config = manifests.read_image_metadata(source, index["digest"])
        runtime_config = image_config.config
        if mutated_role is None:
            assert [layer.digest for layer in layers] == [config["digest"]]
            assert list(runtime_config.environment) == runtime_fields["Env"]
        parsed_strings = [
            *runtime_config.environment,
            runtime_config.user,
            *runtime_config.labels.values(),
            *(layer.digest for layer in layers),
        ]
        # This raises an exception if a value is not a string, or has a lone surrogate.
        assert "".join([*parsed_strings, "."]).encode()


@given(st.integers(60, 70), st.text('[]{},"\\a', max_size=200))
def test_json_depth_ignores_brackets_in_strings(depth, text):
    data = f"[{json.dumps(text)},{'[' * (depth - 1)}{json.dumps(text)}{']' * depth}".encode()
    if depth <= validation.MAX_JSON_DEPTH:
        assert validation.parse_json(data) == json.loads(data)
    else:
        with pytest.raises(ValueError, match="64 levels"):
            validation.parse_json(data)


@pytest.mark.parametrize(
    ("fields", "expected_pattern"),
    [
        ({"attachedDrives": [0] * 240_000}, r"rives\[0\]$"),
        ({"metadata": dict.fromkeys(map(str, range(50_000)), 0)}, r"metadata\['0'\]$"),
        ({"attachedDrives": [[]] * 130_000}, "250000 values"),
    ],
)
def test_many_invalid_values_are_rejected_quickly_with_one_error(fields, expected_pattern):
    body = json.dumps({"image": "a", **fields}).encode()
    initial_cpu_seconds = time.process_time()
    with pytest.raises(InvalidArgumentError, match=expected_pattern):
        request_parsing.structure_body(
            request_parsing.parse_json(body), request_models.ColdCreateRequest
        )
    assert time.process_time() - initial_cpu_seconds < 0.5
