// A box that streams the model's answer to a prompt.

import { send } from "./api.js";
import { find, h, render } from "./dom.js";
import { latency, plural } from "./format.js";

const MOST_TOKENS = 256;
const DEADLINE_MS = 600_000;
const [form, answer, note] = ["#prompt", "#answer", "#answer-note"].map(find);
let [model, asking] = [null, null];

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unread + part.value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The answer was cut off.");
}

async function ask(content, isChat, signal) {
  const input = isChat ? { messages: [{ role: "user", content }] } : { prompt: content };
  const body = { model, ...input, max_tokens: MOST_TOKENS, stream: true, stream_options: { include_usage: true } };
  const started = performance.now();
  const elapsed = () => latency((performance.now() - started) / 1000);
  const response = await send(isChat ? "v1/chat/completions" : "v1/completions", { body, signal });
  let [text, first, tokens] = ["", null, 0];
  for await (const { error, usage, choices } of chunks(response)) {
    if (error) throw new Error(error.message);
    text += choices[0]?.text ?? choices[0]?.delta.content ?? choices[0]?.delta.reasoning_content ?? "";
    if (text) first ??= elapsed();
    tokens = usage?.completion_tokens ?? tokens;
    render(answer, text);
  }
  const timing = `${plural(tokens, "token")} in ${elapsed()}, the first after ${first ?? elapsed()}`;
  return [timing, h("br"), h("code", { title: "For paddock logs --request" }, response.headers.get("X-Request-Id"))];
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (asking) return asking.abort();
  const { text, chat, send: button } = form.elements;
  asking = new AbortController();
  render(button, "Stop");
  render(answer);
  render(note, "Generating…");
  try {
    render(note, await ask(text.value, chat.checked, AbortSignal.any([asking.signal, AbortSignal.timeout(DEADLINE_MS)])));
  } catch (error) {
    render(note, asking.signal.aborted ? "Stopped." : h("span.problem", error.message));
  }
  asking = null;
  render(button, "Send");
});

form.elements.text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!asking) form.requestSubmit();
});

export function aimPrompt(snapshot) {
  model = snapshot.model;
}
