// Node consumers of the gateway. They do not import shim. Usage: node_app.mjs OPENAI_PACKAGE
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { processAssistantStream } from "@ai-sdk/ui-utils";
import { AssistantResponse } from "ai";

const { default: OpenAI } = await import(process.argv[2]);
const isVersion4 = process.argv[2] === "openai-4";
const { assistants, threads } = new OpenAI().beta;
const tools = [{ type: "function", function: { name: "get_weather", parameters: { type: "object", properties: {} } } }];
const assistant = await assistants.create({ model: "m", tools });

async function createThread(content) {
  const thread = await threads.create({ messages: [{ role: "user", content }] });
  return [thread, () => threads.runs.stream(thread.id, { assistant_id: assistant.id })];
}

function submitOutputs(run) {
  const tool_outputs = run.required_action.submit_tool_outputs.tool_calls.map(({ id }) => ({ tool_call_id: id, output: "sunny" }));
  return isVersion4
    ? threads.runs.submitToolOutputsStream(run.thread_id, run.id, { tool_outputs })
    : threads.runs.submitToolOutputsStream(run.id, { thread_id: run.thread_id, tool_outputs });
}

const results = {};

{
  const [thread, stream] = await createThread("weather");
  const run = await stream().finalRun();
  assert.deepEqual(JSON.parse(run.required_action.submit_tool_outputs.tool_calls[0].function.arguments), { city: "Paris" });
  results.toolRound = "";
  await submitOutputs(run).on("textDelta", (delta) => (results.toolRound += delta.value)).finalRun();
  await threads.messages.create(thread.id, { role: "user", content: "letters" });
  results.polled = (await threads.runs.createAndPoll(thread.id, { assistant_id: assistant.id })).status;
}

{
  // Version 4 changes a delta that is still queued when the next arrives, so tokens must not come in bursts.
  const [, stream] = await createThread("letters");
  results.slowReader = "";
  for await (const event of stream()) {
    if (event.event === "thread.message.delta") {
      results.slowReader += event.data.delta.content[0].text.value;
      await sleep(5);
    }
  }
}

{
  const [, stream] = await createThread("too long");
  results.tokenLimit = (await stream().finalRun()).status;
}

for (const question of ["weather", "letters"]) {
  const [thread, stream] = await createThread(question);
  const response = AssistantResponse({ threadId: thread.id, messageId: "msg_1" }, async ({ forwardStream }) => {
    let run = await forwardStream(stream());
    while (run?.status === "requires_action") run = await forwardStream(submitOutputs(run));
    assert.equal(run.status, "completed");
  });
  let text = "";
  await processAssistantStream({
    stream: response.body,
    onTextPart: async (part) => {
      text += part;
      await sleep(5);
    },
    onErrorPart: assert.fail,
  });
  results[`vercel ${question}`] = text;
}

console.log(JSON.stringify(results));
