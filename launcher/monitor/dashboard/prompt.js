// A box that streams the model's answer to a prompt.

import { explain, Refusal, send } from "./api.js";
import { find, h, render } from "./dom.js";
import { Follower } from "./follower.js";
import { duration, latency, plural } from "./format.js";

const MOST_TOKENS = 256;
const DEADLINE_S = 600;
const LENGTHS = /maximum context length is (\d+) tokens.* (\d+) in '(?:messages|prompt)'/;
const [form, answer, note] = ["#prompt", "#answer", "#answer-note"].map(find);
const { text: entry, chat, send: button } = form.elements;
const follower = new Follower(answer);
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
  throw new Error("The stream ended early.");
}

// Only the launcher can count a prompt's tokens. Where they leave too little room, its refusal has the count.
async function start(content, isChat, signal) {
  const input = isChat ? { messages: [{ role: "user", content }] } : { prompt: content };
  const post = (max_tokens) => send(isChat ? "v1/chat/completions" : "v1/completions",
    { body: { model, ...input, max_tokens, stream: true, stream_options: { include_usage: true } }, signal });
  try {
    return await post(MOST_TOKENS);
  } catch (error) {
    const lengths = error.code === "context_length_exceeded" && LENGTHS.exec(error.message);
    if (!lengths) throw error;
    return post(lengths[1] - lengths[2]);
  }
}

async function ask(content, isChat, signal) {
  const started = performance.now();
  const elapsed = () => latency((performance.now() - started) / 1000);
  const response = await start(content, isChat, signal);
  let [text, first, tokens, ending] = ["", null, 0, null];
  for await (const { error, usage, choices } of chunks(response)) {
    if (error) throw new Refusal(response.status, error);
    const [{ text: piece, delta, finish_reason } = {}] = choices;
    text += piece ?? (delta?.reasoning_content ?? "") + (delta?.content ?? "");
    if (text) first ??= elapsed();
    tokens = usage?.completion_tokens ?? tokens;
    ending = finish_reason ?? ending;
    follower.show(text);
  }
  const limit = tokens < MOST_TOKENS ? "the model's context is full" : "this box asks for no more";
  return [
    ending === "length" && [h("span.trouble", `Cut short: ${limit}.`), h("br")],
    `${plural(tokens, "token")} in ${elapsed()}, the first after ${first ?? elapsed()}`,
    h("br"),
    h("code", { title: "For paddock logs --request" }, response.headers.get("X-Request-Id")),
  ];
}

function describeFailure(error, deadline) {
  if (deadline.aborted) return `Cut short: this box waits for ${duration(DEADLINE_S)} at most.`;
  return `${answer.textContent ? "Cut short. " : ""}${explain(error)}`;
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const deadline = AbortSignal.timeout(1000 * DEADLINE_S);
  asking = new AbortController();
  render(button, "Stop");
  follower.clear();
  render(note, "Generating…");
  try {
    render(note, await ask(entry.value, chat.checked, AbortSignal.any([asking.signal, deadline])));
  } catch (error) {
    render(note, asking.signal.aborted ? "Stopped." : h("span.problem", describeFailure(error, deadline)));
  }
  asking = null;
  render(button, "Send");
});

// Stopping is no submission, so it needs no prompt. The second click of a double one must not undo the first.
button.addEventListener("click", (event) => {
  const isRepeat = event.detail > 1;
  if (asking || isRepeat) event.preventDefault();
  if (!isRepeat) asking?.abort();
});

entry.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!asking && !event.repeat) form.requestSubmit();
});

export function aimPrompt(snapshot) {
  model = snapshot.model;
}
