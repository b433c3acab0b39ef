"""The route handlers for a sandbox's usage metrics and event log."""

import json
import math
from itertools import groupby
from statistics import fmean

from quart import Response

from agentenv.api.control import response_models
from agentenv.api.http.request_parsing import get_query_number
from agentenv.api.http.responses import make_json_response
from agentenv.errors import InvalidArgumentError
from agentenv.sandbox.event_log import MAX_ENTRIES
from agentenv.sandbox.sandbox import Sandbox
from agentenv.sandbox.usage_sampler import SAMPLE_INTERVAL_SECONDS, UsageSample

_MAX_FULL_RESOLUTION_SECONDS = 3600
_MAX_DATA_POINTS = _MAX_FULL_RESOLUTION_SECONDS // SAMPLE_INTERVAL_SECONDS


async def get_metrics(sandbox: Sandbox) -> Response:
    """Return the usage samples from the query's `start` to its `end`, both in Unix seconds.

    Samples that span more than an hour are aggregated into buckets.
    """
    start_time = get_query_number("start", 0)
    end_time = get_query_number("end", math.inf)
    if start_time > end_time:
        raise InvalidArgumentError(f"start={start_time} must not be after end={end_time}")
    samples = [
        sample
        for sample in sandbox.usage_sampler.samples
        if start_time <= sample.timestamp <= end_time
    ]
    span_seconds = samples[-1].timestamp - samples[0].timestamp if samples else 0
    bucket_seconds = 1
    if span_seconds > _MAX_FULL_RESOLUTION_SECONDS:
        bucket_seconds = span_seconds // _MAX_DATA_POINTS + 1
    buckets = groupby(samples, lambda sample: sample.timestamp // bucket_seconds)
    return make_json_response(200, [_aggregate_samples(list(bucket)) for _, bucket in buckets])


def _aggregate_samples(samples: list[UsageSample]) -> response_models.JsonObject:
    last_sample = samples[-1]
    return {
        "timestamp": response_models.format_timestamp(last_sample.timestamp),
        "timestampUnix": last_sample.timestamp,
        "cpuCount": last_sample.cpu_count,
        "cpuUsedPct": fmean(sample.cpu_percent for sample in samples),
        "memUsed": max(sample.memory_used_bytes for sample in samples),
        "memCache": last_sample.memory_cache_bytes,
        "memTotal": last_sample.memory_total_bytes,
        "diskUsed": max(sample.disk_used_bytes for sample in samples),
        "diskTotal": last_sample.disk_total_bytes,
    }


async def get_logs(sandbox: Sandbox) -> Response:
    """Return up to the query's `limit` log entries from its `start`, in Unix milliseconds.

    The response has each entry in both of E2B's formats: as a JSON line, and as an object.
    """
    start_time = get_query_number("start", 0) / 1000
    limit = int(get_query_number("limit", MAX_ENTRIES))
    entries = [entry for entry in sandbox.event_log.entries if entry.timestamp >= start_time]
    line_entries = []
    structured_entries = []
    for entry in entries[:limit]:
        timestamp = response_models.format_timestamp(entry.timestamp)
        content = {"level": entry.level, "message": entry.message}
        line_entries.append({"timestamp": timestamp, "line": json.dumps(content)})
        structured_entries.append({"timestamp": timestamp, **content, "fields": {}})
    return make_json_response(200, {"logs": line_entries, "logEntries": structured_entries})
