"""An OpenFeature flag decides which threads move from gpt-4o to its successor.

Needs OPENAI_API_KEY and `pip install openfeature-sdk`. Replace the in-memory provider with your own.
"""

from openfeature import api
from openfeature.evaluation_context import EvaluationContext
from openfeature.flag_evaluation import FlagResolutionDetails
from openfeature.provider.in_memory_provider import InMemoryFlag, InMemoryProvider

from shim import OpenAI


def evaluate_beta_plan(flag, context):
    return FlagResolutionDetails(context.attributes.get("plan") == "beta")


flag = InMemoryFlag("off", {"on": True, "off": False}, context_evaluator=evaluate_beta_plan)
api.set_provider(InMemoryProvider({"successor-model": flag}))
flag_client = api.get_client()


def should_move(thread):
    return flag_client.get_boolean_value("successor-model", False, EvaluationContext(thread.id, thread.metadata))


client = OpenAI(
    backends={"successor": {"models": {"gpt-4o": {"model": "gpt-6-luna", "reasoning_effort": "none"}}}},
    rollout={"from": "default", "to": "successor", "decide": should_move},
)

assistant = client.beta.assistants.create(model="gpt-4o")
for plan in ("free", "beta"):
    thread = {"messages": [{"role": "user", "content": "Which model are you?"}], "metadata": {"plan": plan}}
    run = client.beta.threads.create_and_run_poll(assistant_id=assistant.id, thread=thread)
    if run.status != "completed":
        raise SystemExit(f"The run is {run.status}: {run.last_error}")
    print(f"{plan}: {client.beta.threads.messages.list(run.thread_id).data[0].content[0].text.value}")
