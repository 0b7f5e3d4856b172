// Submits the forms, preserves unsaved input, and streams the playground's responses.

import { withToken } from "./token.js";

const composer = document.getElementById("composer");
const transcript = document.getElementById("transcript");
const sendButton = document.getElementById("send");
const cancelButton = document.getElementById("cancel");
const errorNotice = document.getElementById("problem");
const editor = document.getElementById("editor");
const saveButton = document.getElementById("save");
const search = document.getElementById("search");

search?.addEventListener("submit", (event) => {
  event.preventDefault();
  location.assign(withToken(`${search.action}?${new URLSearchParams(new FormData(search))}`));
});

if (saveButton) {
  const wasRejected = !errorNotice.hidden; // After a rejected save, the fields' default values are unsaved.
  editor.addEventListener("submit", async (event) => {
    event.preventDefault();
    saveButton.disabled = true; // A second save would be reported as a conflict with the first.
    try {
      await fetchFromConsole("/assistants"); // Throws if the console is down or has a new token, so no input is lost.
      editor.action = withToken(editor.action);
      editor.submit();
    } catch (error) {
      showError(error);
      saveButton.disabled = false;
    }
  });
  addEventListener("pageshow", () => (saveButton.disabled = false));
  addEventListener("beforeunload", (event) => {
    const isEdited = wasRejected || [...editor.querySelectorAll("input, textarea")].some((field) => field.value !== field.defaultValue);
    if (isEdited && !saveButton.disabled) event.preventDefault();
  });
}

// Save unsent text in sessionStorage, since the page reloads after each response.
for (const textarea of composer?.querySelectorAll("textarea") ?? []) {
  const key = `${location.pathname} ${textarea.name}`;
  textarea.value ||= sessionStorage.getItem(key) ?? "";
  addEventListener("pagehide", () => (textarea.value ? sessionStorage.setItem(key, textarea.value) : sessionStorage.removeItem(key)));
}

cancelButton?.addEventListener("click", () => (cancelButton.formAction = withToken(composer.action)));

if (sendButton) {
  let isCancelling = false;
  composer.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) sendButton.click();
  });
  composer.addEventListener("submit", async (event) => {
    isCancelling = event.submitter === cancelButton;
    if (isCancelling) return;
    event.preventDefault();
    sendButton.disabled = errorNotice.hidden = true;
    try {
      const pageUrl = await streamRun();
      if (!isCancelling) location.replace(withToken(pageUrl)); // A cancel request already loads that page.
    } catch (error) {
      showError(error);
      sendButton.disabled = false;
    }
  });
}

// Fetches `url` with the token. If the response is an error page, throws an Error with the page's message.
async function fetchFromConsole(url, options) {
  const response = await fetch(withToken(url), options);
  if (response.ok) return response;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  throw new Error((page.getElementById("problem") ?? page.querySelector(".empty p"))?.textContent ?? response.statusText);
}

function showError(error) {
  errorNotice.textContent = error instanceof TypeError ? "The console does not respond. Is it still running?" : error.message;
  errorNotice.hidden = false;
  errorNotice.scrollIntoView({ block: "nearest" });
}

// Submits the form, appends each delta to the transcript, and returns the URL of the thread's page.
async function streamRun() {
  const form = new URLSearchParams(new FormData(composer));
  form.set("stream", "yes");
  const submittedValues = [...composer.querySelectorAll("textarea")].map((textarea) => [textarea, textarea.value]);
  const response = await fetchFromConsole(composer.action, { method: "POST", body: form });
  transcript.querySelector(".empty")?.remove();
  if (form.has("question")) addMessage("user", "User").append(form.get("question"));
  for (const [textarea, text] of submittedValues) {
    if (textarea.value.startsWith(text)) textarea.value = textarea.value.slice(text.length); // Retain newer input.
    textarea.readOnly = textarea.name !== "question"; // A tool call accepts only one output.
  }
  const textElements = new Map();
  for await (const item of readJsonLines(response)) {
    if (item.error) throw new Error(item.error);
    if (item.page) {
      enableCancelButton(item);
    } else {
      if (!textElements.has(item.into)) textElements.set(item.into, addMessage(item.kind, item.name ?? "Assistant"));
      textElements.get(item.into).append(item.text);
    }
    composer.scrollIntoView({ block: "nearest" });
  }
  return composer.action;
}

function enableCancelButton({ page, run }) {
  composer.action = page;
  history.replaceState(null, "", page);
  composer.append(Object.assign(document.createElement("input"), { type: "hidden", name: "run", value: run }));
  cancelButton.hidden = false;
}

// Appends a message to the transcript, and returns the element for its text.
function addMessage(kind, title) {
  const addElement = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));
  const message = addElement(transcript, "article", { className: `message streamed ${kind}` });
  addElement(addElement(message, "header"), "strong", { textContent: title });
  return addElement(message, "div", { className: "text", dir: "auto" });
}

async function* readJsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield* lines.filter(Boolean).map((line) => JSON.parse(line));
  }
}
