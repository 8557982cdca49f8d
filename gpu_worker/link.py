"""The worker's end of its ZeroMQ connection to the scheduler."""

import zmq

from chairlift.address import SchedulerAddress
from chairlift.errors import StartupError
from chairlift.plan.v1.plan_pb2 import (
    Hello,
    ModelInfo,
    Plan,
    Result,
    SchedulerMessage,
    WorkerMessage,
)
from chairlift.wire import MAX_MESSAGE_BYTES, PROTOCOL_VERSION


class Link:
    """One connection: a hello, then plans in order. When it breaks, make a new one.

    Nothing queued for one connection can reach the next, because each has its own socket.
    """

    def __init__(self, address: SchedulerAddress, model: ModelInfo) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self._socket.set(zmq.IPV6, "[" in address.for_workers)
        self._disconnections: zmq.Socket[bytes] = self._socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED
        )
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._disconnections, zmq.POLLIN)
        self._next_step = 1
        self._socket.connect(address.for_workers)
        hello = Hello(protocol_version=PROTOCOL_VERSION, model=model)
        self._socket.send(WorkerMessage(hello=hello).SerializeToString())

    def close(self) -> None:
        self._socket.disable_monitor()
        self._disconnections.close()
        self._socket.close()

    def receive(self, wait_ms: int | None = None) -> Plan | None:
        """The next plan, if it comes in time. With no limit, waits for it.

        Raises ConnectionError where the worker's rows can no longer be right.
        """
        while ready := dict(self._poller.poll(wait_ms)):
            if self._disconnections in ready:
                raise ConnectionError("the scheduler disconnected")
            message = SchedulerMessage.FromString(self._socket.recv())
            if message.HasField("refusal"):
                raise StartupError(f"the scheduler refused this worker: {message.refusal}")
            if message.HasField("plan"):
                if message.plan.step != self._next_step:
                    raise ConnectionError(f"plan {self._next_step} was lost")
                self._next_step += 1
                return message.plan
        return None

    def send(self, result: Result) -> None:
        self._socket.send(WorkerMessage(result=result).SerializeToString())
