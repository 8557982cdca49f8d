"""A CPU device whose graphs are recordings of torch operations and interpreted Triton launches.

Like a CUDA graph, a recording repeats the same work on the same buffers, and keeps every Python
value as it was at capture. It does not model streams or memory pools.
"""

import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from gpu_worker.device import Device


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        call = functools.partial(operation, *args, **kwargs or {})
        recorded = call()

        def again():
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(again)
        return recorded


class ReplayDevice(Device):
    has_graphs = True

    def __init__(self):
        super().__init__()
        self.num_replays = 0

    def capture(self, work):
        from triton.runtime.interpreter import GridExecutor

        recorder, launch = Recorder(), GridExecutor.__call__

        def record_launch(*args, **kwargs):
            recorder.calls.append(functools.partial(launch, *args, **kwargs))
            with _disable_current_modes():
                launch(*args, **kwargs)

        with mock.patch.object(GridExecutor, "__call__", record_launch), recorder:
            work()

        def replay():
            self.num_replays += 1
            for call in recorder.calls:
                call()

        return replay
