"""The grpcio peer: a Probe server, and a client that obeys the runner."""

import asyncio
import base64
import contextlib
import functools
import itertools
import json
import sys

import grpc
from probe_pb2 import Reply, Task

SHAPES = {
    "Unary": "unary_unary",
    "Download": "unary_stream",
    "Upload": "stream_unary",
    "Chat": "stream_stream",
}
ECHO_INITIAL = "x-grpc-test-echo-initial"
ECHO_TRAILING = "x-grpc-test-echo-trailing-bin"


def report(event, **fields):
    print(json.dumps({"event": event, **fields}), flush=True)


@functools.cache
def stub(target, method, path=None):
    return getattr(channel(target), SHAPES[method])(
        path or f"/probe.Probe/{method}", Task.SerializeToString, Reply.FromString
    )


@functools.cache
def channel(target):
    return grpc.aio.insecure_channel(target, [("grpc.enable_http_proxy", 0)])


class Script:
    """What a call's metadata asks of its handler."""

    def __init__(self, context):
        self.context = context
        self.metadata = dict(context.invocation_metadata())
        self.id = self.metadata["x-call-id"]
        sizes = map(int, self.metadata.get("x-reply-sizes", "").split())
        self.reply_sizes = itertools.chain(sizes, itertools.repeat(0))

    async def prepare(self):
        if self.metadata.get("x-gzip") == "replies":
            self.context.set_compression(grpc.Compression.Gzip)
            # grpcio applies the setting only to initial metadata that the handler sends itself.
            await self.context.send_initial_metadata([])
        if ECHO_INITIAL in self.metadata:
            await self.context.send_initial_metadata([(ECHO_INITIAL, self.metadata[ECHO_INITIAL])])
        if ECHO_TRAILING in self.metadata:
            self.context.set_trailing_metadata([(ECHO_TRAILING, self.metadata[ECHO_TRAILING])])

    async def receive(self, task):
        report("received", id=self.id, size=len(task.payload))
        if message := self.metadata.get("x-fail-with-bin"):
            await self.context.abort(grpc.StatusCode.UNKNOWN, message.decode())

    def reply(self):
        return Reply(payload=bytes(next(self.reply_sizes)))


@contextlib.asynccontextmanager
async def reported(context):
    script = Script(context)
    remaining = context.time_remaining()
    report("started", id=script.id, budget_ms=None if remaining is None else remaining * 1000)
    finished = False
    try:
        await script.prepare()
        yield script
        finished = True
    finally:
        report("ended", id=script.id, finished=finished)


async def work(task):
    await asyncio.sleep(task.wait_ms / 1000)


async def forward(task, script, context):
    target, _, later_hops = script.metadata["x-next-hops"].partition(" ")
    onward = [("x-call-id", script.id + "+"), ("x-next-hops", later_hops)]
    try:
        return await stub(target, "Unary")(task, timeout=context.time_remaining(), metadata=onward)
    except grpc.aio.AioRpcError as error:
        await context.abort(error.code(), error.details())


async def unary(task, context):
    async with reported(context) as script:
        await script.receive(task)
        await work(task)
        if script.metadata.get("x-next-hops"):
            return await forward(task, script, context)
        return script.reply()


async def download(task, context):
    async with reported(context) as script:
        await script.receive(task)
        for _ in range(task.count):
            await work(task)
            await context.write(script.reply())


async def upload(tasks, context):
    async with reported(context) as script:
        count = 0
        async for task in tasks:
            await script.receive(task)
            await work(task)
            count += 1
        return Reply(count=count)


async def chat(tasks, context):
    async with reported(context) as script:
        async for task in tasks:
            await script.receive(task)
            await work(task)
            await context.write(script.reply())


async def serve():
    handlers = {
        method: getattr(grpc, f"{SHAPES[method]}_rpc_method_handler")(
            handler, Task.FromString, Reply.SerializeToString
        )
        for method, handler in zip(SHAPES, [unary, download, upload, chat])
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("probe.Probe", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    report("listening", port=port)
    return server


def task_of(order, size):
    return Task(wait_ms=order["wait_ms"], count=order["count"], payload=bytes(size))


async def tasks_of(order, replied):
    for size in order["sizes"]:
        yield task_of(order, size)
        if order["in_turns"]:
            await replied.acquire()
    if order["hold_open"]:
        await asyncio.Future()


def start(order, replied):
    uploads = SHAPES[order["method"]].startswith("stream")
    return stub(order["target"], order["method"], order["path"])(
        tasks_of(order, replied) if uploads else task_of(order, order["sizes"][0]),
        timeout=None if order["budget_ms"] is None else order["budget_ms"] / 1000,
        metadata=[
            (name, base64.b64decode(value) if name.endswith("-bin") else value)
            for name, value in order["metadata"].items()
        ],
        compression=grpc.Compression.Gzip if order["gzip"] else None,
    )


async def follow(order, call, replied):
    echoes = {}
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.CancelledError):
        if SHAPES[order["method"]].endswith("stream"):
            async for reply in call:
                report("reply", id=order["id"], size=len(reply.payload))
                replied.release()
        else:
            report("reply", id=order["id"], size=len((await call).payload))
        echoes["initial"] = (await call.initial_metadata()).get(ECHO_INITIAL)
        if trailing := (await call.trailing_metadata()).get(ECHO_TRAILING):
            echoes["trailing"] = base64.b64encode(trailing).decode()
    code = await call.code()
    report("status", id=order["id"], code=code.value[0], message=await call.details(), **echoes)


async def main():
    server = await serve()
    calls = {}
    async with asyncio.TaskGroup() as followers:
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            if order["order"] == "call":
                replied = asyncio.Semaphore(0)
                calls[order["id"]] = start(order, replied)
                followers.create_task(follow(order, calls[order["id"]], replied))
            else:
                calls[order["id"]].cancel()
        for call in calls.values():
            call.cancel()
    await server.stop(None)


asyncio.run(main())
