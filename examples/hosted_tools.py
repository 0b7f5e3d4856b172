"""Prints an answer's citations and saves its chart. Usage: hosted_tools.py NOTES_FILE

Needs OPENAI_API_KEY. MODEL names the model.
"""

import os
import sys
from pathlib import Path

from openai import AssistantEventHandler

from shim import OpenAI

client = OpenAI()
TOOLS = [{"type": "file_search"}, {"type": "code_interpreter"}]


class Handler(AssistantEventHandler):
    def on_text_done(self, text):
        answer, sources = text.value, []
        for annotation in text.annotations or []:
            if annotation.type == "file_citation":
                sources.append(client.files.retrieve(annotation.file_citation.file_id).filename)
                answer = answer.replace(annotation.text, f" [{len(sources)}]")
        print(answer)
        for number, filename in enumerate(sources, 1):
            print(f"[{number}] {filename}")

    def on_image_file_done(self, image_file):
        Path("chart.png").write_bytes(client.files.content(image_file.file_id).content)
        print("Saved chart.png")


notes = client.files.create(file=Path(sys.argv[1]), purpose="assistants")
assistant = client.beta.assistants.create(model=os.environ.get("MODEL", "gpt-6-luna"), tools=TOOLS)
question = {
    "role": "user",
    "content": "Summarise these notes, and chart their numbers.",
    "attachments": [{"file_id": notes.id, "tools": TOOLS}],
}
with client.beta.threads.create_and_run_stream(
    assistant_id=assistant.id, thread={"messages": [question]}, event_handler=Handler()
) as stream:
    run = stream.get_final_run()

client.beta.threads.delete(run.thread_id)
client.files.delete(notes.id)
if run.status != "completed":
    raise SystemExit(f"The run is {run.status}: {run.last_error or run.incomplete_details}")
