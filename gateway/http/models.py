"""`/v1/models`."""

from typing import Any

from aiohttp import web

from gateway.http.bodies import json_response
from gateway.model import Model
from gateway.pipeline import Pipeline


async def list_models(pipeline: Pipeline, _request: web.Request) -> web.Response:
    cards = list(map(_card, pipeline.catalogue.models.values()))
    return json_response({"object": "list", "data": cards})


async def one_model(pipeline: Pipeline, request: web.Request) -> web.Response:
    return json_response(_card(pipeline.catalogue.find(request.match_info["id"])))


def _card(model: Model) -> dict[str, Any]:
    return {
        "id": model.info.name,
        "object": "model",
        "created": int(model.loaded_at),
        "owned_by": "chairlift",
        "max_model_len": model.info.max_model_len,
    }
