"""An Assistants program with one changed line: the import.

Needs OPENAI_API_KEY, and SHIM_BACKEND_URL for a backend other than OpenAI. MODEL names the model.
"""

import json
import os

from shim import OpenAI  # was: from openai import OpenAI

client = OpenAI()
assistant = client.beta.assistants.create(
    model=os.environ.get("MODEL", "gpt-6-luna"),
    instructions="You are a helpful assistant.",
    tools=[
        {
            "type": "function",
            "function": {
                "name": "get_weather",
                "description": "Get the current weather in a city",
                "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
            },
        }
    ],
)
thread = client.beta.threads.create(messages=[{"role": "user", "content": "What is the weather in Paris?"}])

run = client.beta.threads.runs.create_and_poll(thread_id=thread.id, assistant_id=assistant.id)
while run.status == "requires_action":
    outputs = [
        {"tool_call_id": call.id, "output": f"18 degrees and sunny in {json.loads(call.function.arguments)['city']}"}
        for call in run.required_action.submit_tool_outputs.tool_calls
    ]
    run = client.beta.threads.runs.submit_tool_outputs_and_poll(
        thread_id=thread.id, run_id=run.id, tool_outputs=outputs
    )

if run.status != "completed":
    raise SystemExit(f"The run is {run.status}: {run.last_error or run.incomplete_details}")
for message in client.beta.threads.messages.list(thread.id, order="asc"):
    print(f"{message.role}: {message.content[0].text.value}")
