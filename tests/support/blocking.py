"""Adapters that let one test body drive a sync or an async client."""

import asyncio
import inspect
import threading

import openai


class LoopThread:
    """An event loop that runs on a dedicated thread."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, awaitable):
        async def await_result():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(await_result(), self.loop).result(60)

    def close(self):
        async def cancel_tasks():
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self.loop.shutdown_asyncgens()

        self.run(cancel_tasks())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class BlockingProxy:
    """A synchronous proxy for an async object. Async results are wrapped recursively."""

    def __init__(self, target, loop):
        self.target = target
        self.loop = loop

    def _wrap(self, value):
        if inspect.isawaitable(value):
            value = self.loop.run(value)
        is_async = any(hasattr(type(value), name) for name in ("__aiter__", "__aenter__"))
        is_resource = type(value).__name__.startswith("Async") or ".aio." in type(value).__module__
        return BlockingProxy(value, self.loop) if is_async or is_resource or inspect.isroutine(value) else value

    def __getattr__(self, name):
        return self._wrap(getattr(self.target, name))

    def __call__(self, *arguments, **keywords):
        return self._wrap(self.target(*arguments, **keywords))

    def __iter__(self):
        iterator = self.target.__aiter__()
        while (value := self.loop.run(anext(iterator, StopIteration))) is not StopIteration:
            yield value

    def __next__(self):
        return self.loop.run(anext(self.target))

    def __enter__(self):
        return self._wrap(self.target.__aenter__())

    def __exit__(self, *exception):
        self.loop.run(self.target.__aexit__(*exception))


def create_recording_handler(client):
    """Returns a sync or async event handler, to match `client`. Its `calls` lists each callback and its arguments."""
    is_async = isinstance(client, BlockingProxy)
    base = openai.AsyncAssistantEventHandler if is_async else openai.AssistantEventHandler
    calls = []

    def build_callback(name):
        def record_call(self, *arguments):
            calls.append((name, *(a.model_copy(deep=True) if hasattr(a, "model_copy") else a for a in arguments)))

        async def record_call_async(self, *arguments):
            record_call(self, *arguments)

        return record_call_async if is_async else record_call

    callbacks = {name: build_callback(name) for name in dir(base) if name.startswith("on_")}
    return type("Recorder", (base,), {**callbacks, "calls": calls})()


def get_callback_arguments(handler, name):
    return [arguments for called_name, *arguments in handler.calls if called_name == name]
