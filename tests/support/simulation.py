"""The real scheduler core, driven by seeded random events against a fake worker.

The worker writes tokens into a fake cache and reads them back through the plans' block tables,
and each new token is a hash of what it read. So a wrong, shared or stale block changes an output.
"""

import itertools
import random
import zlib
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from chairlift.link.v1.link_pb2 import Choice, Command, Submit
from chairlift.plan.v1.plan_pb2 import ModelInfo, Result, Sampling
from chairlift.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from chairlift.wire import pack, unpack
from gpu_worker.rows import Rows, table_shape
from scheduler_service.core.scheduler import RESOURCE_EXHAUSTED, Scheduler

VOCAB_SIZE = 101


def model_info(**overrides):
    defaults = {
        "name": "m",
        "vocab_size": VOCAB_SIZE,
        "max_model_len": 64,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 16,
        "block_size": 4,
        "num_blocks": 64,
        "gap_seconds": 5e-4,
    }
    return ModelInfo(**defaults | overrides)


def next_token(context, seed, choice_index):
    return zlib.crc32(pack(context), seed + choice_index) % VOCAB_SIZE


def expected_output(submit, choice_index):
    context, output = unpack(submit.prompt).tolist(), []
    while len(output) < submit.max_tokens and not set(output[-1:]) & set(submit.stop_token_ids):
        output.append(next_token(context + output, submit.sampling.seed, choice_index))
    return output


class FakeWorker:
    def __init__(self, model):
        self.model = model
        self.rows = Rows(model)
        self.tables = np.zeros(table_shape(model), np.int32)
        self.cache = np.full((model.num_blocks, model.block_size), -7, np.int32)
        self.latest = np.zeros(model.max_num_seqs, np.int32)
        self.joins = {}

    def run(self, plan, seconds=0.0):
        self.joins |= {join.row: join for join in plan.joins}
        step = self.rows.apply(plan)
        assert 0 < len(step.token_ids) <= self.model.max_num_batched_tokens
        self.tables.ravel()[step.table_cells] = step.table_values
        fed_back = step.token_ids < 0
        step.token_ids[fed_back] = self.latest[~step.token_ids[fed_back]]
        self.cache.ravel()[step.slots] = step.token_ids
        for row, length in zip(step.sampled_rows.tolist(), step.sampled_positions, strict=True):
            context, join = self.cache[self.tables[row]].ravel()[:length], self.joins[row]
            self.latest[row] = next_token(context, join.sampling.seed, join.choice_index)
        token_ids = pack(self.latest[step.sampled_rows])
        return Result(
            step=plan.step, rows=pack(step.sampled_rows), token_ids=token_ids, seconds=seconds
        )


@dataclass
class Client:
    submit: Submit
    expected: list
    received: list = field(default_factory=list)
    paused: bool = False


class Simulation:
    """One server with random limits. `seen` counts the branches that ran."""

    def __init__(self, seed, seen: Counter):
        self.random = rng = random.Random(seed)
        self.seen = seen
        self.model = model_info(
            max_num_seqs=rng.randint(1, 8),
            max_num_batched_tokens=rng.choice([1, 3, 8, 64]),
            block_size=rng.choice([1, 2, 4, 7]),
            num_blocks=rng.randint(4, 24),
        )
        self.batching = rng.choice(["continuous"] * 4 + ["dynamic", "static"])
        self.arrival_rate = rng.uniform(0.05, 0.5)
        self.core = Scheduler(rng.randint(2, 12), self.batching)
        self.core.add_worker(self.model)
        self.worker = FakeWorker(self.model)
        self.plans = deque()
        self.clients = {}  # By gateway and sequence id.
        self.ids = itertools.count()

    def run(self, num_steps):
        stop_at = self.seen["steps"] + num_steps
        for _ in range(100 * num_steps):
            if self.seen["steps"] >= stop_at:
                break
            self.core.now += self.random.choice([0.001, 0.01, 1])
            self._disturb()
            self._advance()
        for key, client in list(self.clients.items()):
            if client.paused:
                self.core.apply(key[0], Command(resume=key[1]))
        while self._advance() or self.core.wake_time() is not None:
            self.core.now += 1
        self.seen[self.batching] += 1
        assert not self.clients, "a sequence starved"
        (stats,) = self.core.stats()
        assert stats.kv_cache_usage_perc == 0, "a block leaked"
        assert stats.num_requests_running == stats.num_requests_waiting == 0
        self.seen["preempted"] += stats.num_preemptions_total

    def _disturb(self):
        rng = self.random
        if rng.random() < self.arrival_rate:
            self._submit(gateway=rng.randrange(2))
        if not self.clients or rng.random() > 0.06:
            return
        (gateway, sequence_id), client = rng.choice(list(self.clients.items()))
        action = "resume" if client.paused else rng.choice(["cancel", "pause"])
        if rng.random() < 0.03:
            action = "gateway lost"
            self.core.remove_gateway(gateway)
            self.clients = {key: c for key, c in self.clients.items() if key[0] != gateway}
        else:
            self.core.apply(gateway, Command(**{action: sequence_id}))
            client.paused = action == "pause"
            if action == "cancel":
                del self.clients[gateway, sequence_id]
        self.seen[f"{action}, {'step in flight' if self.plans else 'idle'}"] += 1

    def _submit(self, gateway):
        rng = self.random
        room = min(self.model.max_model_len, self.model.num_blocks * self.model.block_size)
        prompt = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, max(1, room // 2)))
        submit = Submit(
            model=self.model.name,
            prompt=pack(prompt),
            choices=[Choice(sequence_id=next(self.ids), index=i) for i in range(rng.randint(1, 2))],
            max_tokens=rng.randint(1, room - len(prompt)),
            stop_token_ids=rng.sample(range(VOCAB_SIZE), rng.choice([0, 5])),
            sampling=Sampling(seed=rng.randrange(1000)),
            priority=rng.choice([0, 0, -1, 100]),
        )
        for choice in submit.choices:
            expected = expected_output(submit, choice.index)
            self.clients[gateway, choice.sequence_id] = Client(submit, expected)
        self.core.apply(gateway, Command(submit=submit))
        self._deliver()

    def _advance(self):
        self.plans.extend(iter(lambda: self.core.next_plan(self.model.name), None))
        self._check_blocks()
        if not self.plans:
            return False
        self.seen["planned ahead"] += len(self.plans) > 1
        self.seen["steps"] += 1
        result = self.worker.run(self.plans.popleft(), seconds=self.random.choice([0, 0, 0, 1]))
        self.core.settle(self.model.name, result)
        self._deliver()
        # The next plan leaves before the next disturbance, as it does in the server.
        self.plans.extend(iter(lambda: self.core.next_plan(self.model.name), None))
        return True

    def _deliver(self):
        for gateway, outputs in self.core.take_outputs().items():
            ids, token_ids = unpack(outputs.sequence_ids, "<i8"), unpack(outputs.token_ids)
            for sequence_id, token_id in zip(ids.tolist(), token_ids.tolist(), strict=True):
                client = self.clients[gateway, sequence_id]
                client.received.append(token_id)
                assert client.received == client.expected[: len(client.received)], "wrong token"
            for ended in outputs.ended:
                client = self.clients.pop((gateway, ended.sequence_id))
                if ended.HasField("error"):
                    assert ended.error.code == RESOURCE_EXHAUSTED and not client.received
                    self.seen["refused"] += 1
                    continue
                assert client.received == client.expected
                stopped = client.received[-1] in client.submit.stop_token_ids
                assert ended.reason == (FINISH_REASON_STOP if stopped else FINISH_REASON_LENGTH)
                self.seen["stopped" if stopped else "reached max_tokens"] += 1

    def _check_blocks(self):
        """Every block is free, or held for a token that a row has computed."""
        planner = self.core._planners[self.model.name]
        lengths = planner.batch.num_computed[planner.batch.rows].tolist()
        needed = sum(map(planner.blocks.blocks_for, lengths))
        assert planner.blocks.num_free + needed == self.model.num_blocks, "a block leaked"


def simulate(num_steps, steps_a_server=500):
    seen = Counter()
    seeds = itertools.count()
    while seen["steps"] < num_steps:
        Simulation(next(seeds), seen).run(steps_a_server)
    return seen
