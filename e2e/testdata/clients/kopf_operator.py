"""A kopf operator with the default settings. e2e/operators_test.go describes its arguments and output."""
import asyncio
import logging
import signal
import sys
import time

import kopf
# kopf posts Events and patches objects with this client, which has its own rules for repeating a request.
from kopf._cogs.clients import api

namespace, target, name = sys.argv[1:]
url = "/api/v1/namespaces/{}/configmaps".format
settings, logger, tasks = kopf.OperatorSettings(), logging.getLogger(), []


def now():
    return time.time_ns() // 1_000_000


async def record(kind, value, pause, call):
    start, error = now(), ""
    try:
        value = (await call)["data"]["n" if kind == "read" else "token"]
    except Exception as e:
        error = f"{type(e).__name__}: {e}".replace("\n", " ")
    print("record", kind, now(), value, start, error, flush=True)
    await asyncio.sleep(pause)


async def create():
    for i in range(3000):
        body = {"metadata": {"generateName": "made-"}, "data": {"token": f"{name}-{i}"}}
        await record("create", f"{name}-{i}", 0.02, api.post(url(target), payload=body, settings=settings, logger=logger))


async def read():
    for _ in range(3000):
        await record("read", 0, 0.2, api.get(url(namespace) + "/stamp", settings=settings, logger=logger))


@kopf.on.event("configmaps", when=lambda name, **_: name == "stamp")
async def stamped(body, **_):
    print("record event", now(), body["data"]["n"], flush=True)
    if not tasks:
        tasks.extend(asyncio.create_task(work()) for work in (create, read))


# It ends by itself, as the others do.
signal.alarm(900)
kopf.run(standalone=True, namespaces=[namespace], settings=settings)
