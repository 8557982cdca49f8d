from prometheus_client.parser import text_string_to_metric_families

from chairlift.v1.inference_pb2 import ModelStats

FIGURES = {
    "num_requests_running": 1,
    "num_requests_waiting": 2,
    "kv_cache_usage_perc": 0.5,
    "num_preemptions_total": 3,
    "prompt_tokens_total": 4,
    "generation_tokens_total": 5,
}


async def scrape(rig):
    response = await rig.http.get("/metrics", raise_for_status=True)
    families = text_string_to_metric_families(await response.text())
    return {(s.labels["model"], s.name): s.value for family in families for s in family.samples}


async def test_metrics_start_at_zero_and_follow_the_scheduler(rig):
    zeros = {("tiny", f"chairlift_{name}"): 0 for name in FIGURES}
    assert await scrape(rig) == zeros
    odd = 'a "name"\n} 1'
    rig.scheduler.stats = [ModelStats(model=odd, **FIGURES)]
    assert await scrape(rig) == zeros | {(odd, f"chairlift_{k}"): v for k, v in FIGURES.items()}
    await rig.scheduler.stop()
    assert await scrape(rig) == {}
