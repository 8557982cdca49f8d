"""`/metrics`: the scheduler's figures, so that every gateway reports the whole server."""

from collections.abc import Iterable, Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chairlift.v1.inference_pb2 import ModelStats
from gateway.pipeline import Pipeline

# Each is a field of ModelStats.
DESCRIPTIONS = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences that are queued or paused.",
    "kv_cache_usage_perc": "The share of KV blocks in use, from 0 to 1.",
    "num_preemptions_total": "Times that a sequence lost its row because the pool ran out.",
    "prompt_tokens_total": "Prompt tokens of the sequences that reached their first new token.",
    "generation_tokens_total": "Tokens generated.",
}


class _Snapshot(Collector):
    def __init__(self, models: Iterable[ModelStats]) -> None:
        self._models = list(models)

    def collect(self) -> Iterator[Metric]:
        for name, description in DESCRIPTIONS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"chairlift_{name}", description, labels=["model"])
            for stats in self._models:
                family.add_metric([stats.model], getattr(stats, name))
            yield family


async def metrics(pipeline: Pipeline, _request: web.Request) -> web.Response:
    models: dict[str, ModelStats] = {}
    # With no answer there are no samples: zeros would look like an idle server that had restarted.
    if (reported := await pipeline.link.stats()) is not None:
        models = {name: ModelStats(model=name) for name in pipeline.catalogue.models}
        models |= {stats.model: stats for stats in reported}
    body = generate_latest(_Snapshot(models.values()))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
