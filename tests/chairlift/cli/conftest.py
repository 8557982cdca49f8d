"""A scripted server, which can say what no real model says on demand."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from chairlift.v1 import inference_pb2 as api
from chairlift.v1 import inference_pb2_grpc


class EchoServer(inference_pb2_grpc.InferenceServicer):
    """Says each prompt back a character at a time, the last prompt first."""

    def __init__(self):
        self.models = ["echo"]
        self.has_chat_template = True
        self.starts = []
        self.cancelled = threading.Event()

    def ListModels(self, request, context):
        return api.ListModelsResponse(models=[api.Model(name=name) for name in self.models])

    def Tokenize(self, request, context):
        if not self.has_chat_template:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no chat template")
        return api.TokenizeResponse()

    def Generate(self, requests, context):
        requests = list(requests)
        self.starts += [request.start for request in requests]
        for request in reversed(requests):
            prompt = request.start.text or request.start.messages[-1].content
            for character in "" if prompt == "fail" else prompt.upper():
                yield api.GenerateResponse(events=[api.Event(id=request.id, text=character)])
            if prompt == "hang":
                context.add_callback(self.cancelled.set)
                self.cancelled.wait()
            end = {"error": {"message": "it\nbroke\a"}} if prompt == "fail" else {"finish": {}}
            yield api.GenerateResponse(events=[api.Event(id=request.id, **end)])


@pytest.fixture
def echo():
    servicer = EchoServer()
    server = grpc.server(ThreadPoolExecutor(4))
    inference_pb2_grpc.add_InferenceServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    servicer.flag = f"--address={servicer.address}"
    server.start()
    yield servicer
    servicer.cancelled.set()
    server.stop(None).wait()
