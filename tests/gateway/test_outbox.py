import asyncio

from gateway.events import Event
from gateway.outbox import BATCH_WEIGHT, MAX_FULL_BATCHES, Outbox


async def test_a_congested_outbox_has_no_room_until_it_is_drained():
    outbox = Outbox(streaming=True)
    writer = asyncio.create_task(outbox.take())
    await asyncio.sleep(0)
    for number in range(MAX_FULL_BATCHES):
        assert not outbox.is_congested
        outbox.put(Event(str(number)))
        outbox.add_weight(BATCH_WEIGHT)
    await asyncio.wait([room := asyncio.create_task(outbox.wait_for_room()), writer], timeout=0.01)
    assert not room.done()
    outbox.put(Event("last"))
    outbox.close()
    events = await writer
    while batch := await outbox.take():
        events += batch
    await room
    assert [event.id for event in events] == [*map(str, range(MAX_FULL_BATCHES)), "last"]
