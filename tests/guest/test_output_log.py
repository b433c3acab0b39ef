"""Tests of the guest's output logs, run on the host's file system with small limits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentenv.guest import output_log, protocol

FRAME_KINDS = [protocol.FRAME_DATA, protocol.FRAME_STDERR]
LIMITS = {
    "MAX_STREAM_BYTES": 100,
    "MAX_STREAM_MEMORY_BYTES": 20,
    "MAX_TOTAL_MEMORY_BYTES": 50,
    "MAX_TOTAL_DISK_BYTES": 300,
    "MIN_FREE_DISK_BYTES": 0,
    "OUTPUT_CHUNK_BYTES": 7,
    "_MIN_FILE_QUOTA_BYTES": 10,
}
WRITE_STRATEGY = st.tuples(st.sampled_from(FRAME_KINDS), st.binary(min_size=1, max_size=40))


@pytest.fixture(scope="module", autouse=True)
def small_limits(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LIMITS.items():
            patch.setattr(output_log, name, value)
        patch.setattr(output_log, "_LOG_DIRECTORY", tmp_path_factory.mktemp("output"))
        yield


def read_all_chunks(output):
    offsets = {frame_kind: log.start_offset for frame_kind, log in output.logs_by_kind.items()}
    chunks = []
    while chunk := output.read_next_chunk(offsets):
        frame_kind, data = chunk
        offsets[frame_kind] += len(data)
        chunks.append(chunk)
    return chunks


@given(st.lists(WRITE_STRATEGY, min_size=10, max_size=40), st.booleans())
def test_read_next_chunk_returns_retained_bytes_in_write_order(chunks, can_use_disk):
    output = output_log.ProcessOutput(
        output_log.OutputQuotas(), FRAME_KINDS, can_use_disk=can_use_disk
    )
    written_byte_records = []
    offsets = dict.fromkeys(FRAME_KINDS, 0)
    for frame_kind, data in chunks:
        output.append(frame_kind, data, is_sent=False)
        written_byte_records += [
            (frame_kind, offset, byte) for offset, byte in enumerate(data, offsets[frame_kind])
        ]
        offsets[frame_kind] += len(data)
    limit_bytes = LIMITS["MAX_STREAM_BYTES" if can_use_disk else "MAX_STREAM_MEMORY_BYTES"]
    expected = [
        (frame_kind, byte)
        for frame_kind, offset, byte in written_byte_records
        if offset >= offsets[frame_kind] - limit_bytes
    ]
    assert [
        (frame_kind, byte) for frame_kind, data in read_all_chunks(output) for byte in data
    ] == expected
    output.discard()


@given(st.text(min_size=1), st.data())
def test_split_incomplete_character_keeps_complete_characters(text, hypothesis_data):
    data = text.encode()[: hypothesis_data.draw(st.integers(1, len(text.encode())))]
    complete, incomplete = output_log.split_incomplete_character(data)
    assert (complete.decode(), complete + incomplete) == (data.decode(errors="ignore"), data)


def test_total_limit_evicts_sent_output_before_unsent_output():
    quotas = output_log.OutputQuotas()
    unsent_output, *sent_outputs = (
        output_log.ProcessOutput(quotas, FRAME_KINDS, can_use_disk=True) for _ in range(5)
    )
    for output in unsent_output, *sent_outputs:
        output.append(protocol.FRAME_DATA, bytes(100), is_sent=output is not unsent_output)
    gaps = [
        output.describe_gaps(dict.fromkeys(FRAME_KINDS, 0))
        for output in (unsent_output, *sent_outputs)
    ]
    expected_gap = "100 bytes of stdout before offset 100"
    assert gaps == ["", expected_gap, expected_gap, "", ""]
    for output in unsent_output, *sent_outputs:
        output.discard()


def test_memory_limit_moves_small_logs_to_disk():
    quotas = output_log.OutputQuotas()
    outputs = [output_log.ProcessOutput(quotas, FRAME_KINDS, can_use_disk=True) for _ in range(20)]
    for index, output in enumerate(outputs):
        output.append(protocol.FRAME_DATA, b"%7d" % index, is_sent=True)
    assert sum(len(output.logs_by_kind[protocol.FRAME_DATA]._buffer) for output in outputs) == 49
    for index, output in enumerate(outputs):
        assert read_all_chunks(output) == [(protocol.FRAME_DATA, b"%7d" % index)]
        output.discard()


def test_log_keeps_tail_in_memory_when_disk_is_full(monkeypatch):
    memory_limit_bytes = output_log.MAX_STREAM_MEMORY_BYTES
    log = output_log.StreamLog(output_log.OutputQuotas(), can_use_disk=True)
    data = bytes(index % 251 for index in range(memory_limit_bytes + 2))
    log.append(data[:-1], is_sent=False)
    monkeypatch.setattr(output_log, "MIN_FREE_DISK_BYTES", 1 << 62)
    log.append(data[-1:], is_sent=False)
    assert log.read(log.start_offset, len(data)) == data[-memory_limit_bytes:]
