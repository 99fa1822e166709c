"""Tasks take turns, with ranges open across their waits, and one is cancelled."""

import asyncio

import torch
from tiny import Training


async def train(training):
    losses = []
    for _ in range(6):
        with torch.profiler.record_function("turn"):
            await asyncio.sleep(0)
            losses.append(training.step())
    return losses


async def main():
    sleeper = asyncio.create_task(asyncio.sleep(600))
    print(await asyncio.gather(train(Training()), train(Training())))
    print(await asyncio.to_thread(Training().step), sleeper.cancel())


asyncio.run(main())
