"""The life of every request, from submission to its last word. No I/O and no clock."""

import itertools
from collections import defaultdict

import numpy as np

from chairlift.link.v1.link_pb2 import Catalogue, Command, Ended, Outputs, Submit
from chairlift.plan.v1.plan_pb2 import ModelInfo, Plan, Result
from chairlift.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Error, ModelStats
from chairlift.wire import NO_TOKEN, PROTOCOL_VERSION, Column, pack, unpack
from scheduler_service.core.planner import Planner
from scheduler_service.core.policy import FirstCome
from scheduler_service.core.sequence import Request, Sequence

# gRPC status numbers.
INVALID_ARGUMENT, RESOURCE_EXHAUSTED, INTERNAL, UNAVAILABLE = 3, 8, 13, 14


class Scheduler:
    """After any event, send every `next_plan()` to the worker and `take_outputs()` to gateways."""

    def __init__(self, max_concurrent_requests: int) -> None:
        self._max_sequences = max_concurrent_requests  # Each of a request's choices counts.
        self._arrivals = itertools.count()
        self._sequences: dict[tuple[int, int], Sequence] = {}  # By gateway and id.
        self._planners: dict[str, Planner] = {}  # By model.
        self._totals: dict[str, ModelStats] = {}
        self._outputs: defaultdict[int, Outputs] = defaultdict(Outputs)

    def add_worker(self, model: ModelInfo) -> None:
        self._planners[model.name] = Planner(model, FirstCome())
        self._totals.setdefault(model.name, ModelStats(model=model.name))

    def remove_worker(self, model: str) -> None:
        error = Error(code=UNAVAILABLE, message="the worker was lost")
        for sequence in [s for s in self._sequences.values() if s.request.model == model]:
            self._end(sequence, Ended(error=error))
        _add_totals(self._totals[model], self._planners.pop(model))

    def remove_gateway(self, gateway: int) -> None:
        for sequence in [s for s in self._sequences.values() if s.request.gateway == gateway]:
            self._drop(sequence)
        self._outputs.pop(gateway, None)

    def apply(self, gateway: int, command: Command) -> None:
        kind = command.WhichOneof("kind")
        if kind == "submit":
            self._submit(gateway, command.submit)
        elif kind and (sequence := self._sequences.get((gateway, getattr(command, kind)))):
            if kind == "cancel":
                self._drop(sequence)
            else:
                self._set_paused(sequence, kind == "pause")

    def next_plan(self, model: str) -> Plan | None:
        return self._planners[model].next_plan()

    def settle(self, model: str, result: Result) -> None:
        planner = self._planners[model]
        planner.mark_settled(result)
        batch = planner.batch
        # numpy indexes fastest with its own integer size.
        rows, token_ids = (unpack(c).astype(np.intp) for c in (result.rows, result.token_ids))
        # A sequence may have left since this step was planned, and another taken its row.
        current = batch.unchanged_since(result.step, rows)
        drawn = current & (token_ids != NO_TOKEN)
        for gateway in batch.num_by_gateway:
            (own,) = (drawn & (batch.gateways[rows] == gateway)).nonzero()
            if len(own):
                self._add_logprobs(self._outputs[gateway], result, own)
                self._outputs[gateway].sequence_ids += pack(batch.sequence_ids[rows[own]], "<i8")
                self._outputs[gateway].token_ids += pack(token_ids[own])
                self._totals[model].generation_tokens_total += len(own)
        for sequence, token_id in batch.record(rows[current], token_ids[current]):
            if token_id == NO_TOKEN:
                message = "the model's logits were not finite; try a wider --dtype"
                self._end(sequence, Ended(error=Error(code=INTERNAL, message=message)))
            elif token_id in sequence.request.stop_token_ids:
                self._end(sequence, Ended(reason=FINISH_REASON_STOP))
            elif batch.is_at_limit(sequence):
                self._end(sequence, Ended(reason=FINISH_REASON_LENGTH))

    def take_outputs(self) -> dict[int, Outputs]:
        """What each gateway has not yet been told."""
        outputs, self._outputs = self._outputs, defaultdict(Outputs)
        return outputs

    def catalogue(self) -> Catalogue:
        models = [planner.model for planner in self._planners.values()]
        return Catalogue(models=models, protocol_version=PROTOCOL_VERSION)

    def stats(self) -> list[ModelStats]:
        report = []
        for model, totals in self._totals.items():
            stats = ModelStats()
            stats.CopyFrom(totals)
            if planner := self._planners.get(model):
                num_live = sum(s.request.model == model for s in self._sequences.values())
                stats.num_requests_running = len(planner.batch.sequences)
                stats.num_requests_waiting = num_live - stats.num_requests_running
                stats.kv_cache_usage_perc = 1 - planner.blocks.num_free / planner.blocks.num_blocks
                _add_totals(stats, planner)
            report.append(stats)
        return report

    def _submit(self, gateway: int, submit: Submit) -> None:
        request = Request(
            gateway=gateway,
            model=submit.model,
            prompt=unpack(submit.prompt),
            max_tokens=submit.max_tokens,
            stop_token_ids=frozenset(submit.stop_token_ids),
            sampling=submit.sampling,
        )
        if refusal := self._refusal(request, len(submit.choices)):
            for choice in submit.choices:
                self._outputs[gateway].ended.add(sequence_id=choice.sequence_id, error=refusal)
            return
        for choice in submit.choices:
            sequence = Sequence(request, choice.sequence_id, choice.index, next(self._arrivals))
            self._sequences[gateway, sequence.id] = sequence
            self._planners[request.model].policy.add(sequence)

    def _refusal(self, request: Request, num_choices: int) -> Error | None:
        if request.model not in self._planners:
            return Error(code=UNAVAILABLE, message="no worker is serving this model")
        if len(self._sequences) + num_choices > self._max_sequences:
            limit = f"--max-concurrent-requests is {self._max_sequences}"
            if num_choices > self._max_sequences:
                return Error(code=INVALID_ARGUMENT, message=f"n is {num_choices}, and {limit}")
            return Error(code=RESOURCE_EXHAUSTED, message=f"the server is full: {limit}")
        # The gateway has checked these, but perhaps against a worker that has since been replaced.
        model = self._planners[request.model].model
        room = min(model.max_model_len, model.num_blocks * model.block_size)
        if len(request.prompt) + request.max_tokens > room:
            message = f"the prompt and max_tokens together must fit in {room} tokens"
            return Error(code=INVALID_ARGUMENT, message=message)
        if max((request.prompt.max(), *request.stop_token_ids)) >= model.vocab_size:
            message = f"token ids must be below {model.vocab_size}"
            return Error(code=INVALID_ARGUMENT, message=message)
        return None

    def _add_logprobs(self, outputs: Outputs, result: Result, own: Column) -> None:
        """Copies those of the result's tokens at `own`, which are about to join `outputs`."""
        if not result.logprobs:
            return
        first = len(unpack(outputs.token_ids))
        places = {index: place for place, index in enumerate(own.tolist(), first)}
        for logprobs in result.logprobs:
            if logprobs.index in places:
                outputs.logprobs.append(logprobs)
                outputs.logprobs[-1].index = places[logprobs.index]

    def _set_paused(self, sequence: Sequence, paused: bool) -> None:
        # A token in flight at a pause is dropped. The same draw is made again on resumption.
        planner = self._planners[sequence.request.model]
        if paused and not sequence.paused:
            planner.withdraw(sequence)
        elif sequence.paused and not paused:
            planner.policy.add(sequence)
        sequence.paused = paused

    def _end(self, sequence: Sequence, ended: Ended) -> None:
        ended.sequence_id = sequence.id
        self._outputs[sequence.request.gateway].ended.append(ended)
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        request = sequence.request
        if not sequence.paused:
            self._planners[request.model].withdraw(sequence)
        del self._sequences[request.gateway, sequence.id]


def _add_totals(stats: ModelStats, planner: Planner) -> None:
    stats.num_preemptions_total += planner.num_preemptions
    stats.prompt_tokens_total += planner.batch.num_prompt_tokens
