"""A DashScope Assistant program with two added lines: `import shim` and `shim.install()`.

Needs DASHSCOPE_API_KEY. MODEL names the model.
"""

import os

import dashscope

import shim

shim.install()

assistant = dashscope.Assistants.create(
    model=os.environ.get("MODEL", "qwen4-max"),
    instructions="Use the calculator for arithmetic.",
    tools=[{"type": "calculator"}],
)
thread = dashscope.Threads.create(messages=[{"role": "user", "content": "What is 12313 x 13232?"}])

for event, data in dashscope.Runs.create(thread.id, assistant_id=assistant.id, stream=True):
    if event == "thread.message.delta":
        print(data.delta.content.text.value, end="", flush=True)
    elif event == "thread.run.step.delta":
        call = data.delta.step_details.tool_calls[0]
        print(call[call["type"]]["arguments"], call[call["type"]]["output"], sep="", end="", flush=True)
    elif event == "thread.run.step.completed":
        print()
    elif event == "thread.run.failed":
        raise SystemExit(data.last_error["message"])
