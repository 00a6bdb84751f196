// Calls to the launcher. URLs are relative, so the page also works under a proxy's prefix.

const DEADLINE_MS = 4000;

export class Refusal extends Error {
  constructor(status, error, key) {
    super(error?.message ?? `HTTP ${status}`);
    this.code = error?.code;
    this.key = key; // the one that was sent
    this.noKeyOpens = this.code === "admin_key_required"; // The cluster has no admin key.
    this.needsKey = (status === 401 || status === 403) && !this.noKeyOpens;
  }
}

// Each browser has its own words for a failed connection, and none of them helps.
export const explain = (error) => (error instanceof Refusal ? error.message : "The launcher does not answer.");

// `kind` is "api" or "admin".
const enteredKey = (kind) => sessionStorage.getItem(`${kind}-key`);

// Each key stands in for the other, since the admin key opens every route.
const keyFor = (kind) => [kind, "api", "admin"].map(enteredKey).find((key) => key != null);

// A refusal of a stand-in, or of a key that has been replaced since, says nothing of what was entered.
export const wasRejected = (kind, refusal) => refusal.key != null && refusal.key === enteredKey(kind);

export function onKeyEntered(kind, form, then) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    // A header cannot carry control characters, so with one no request would get as far as being refused.
    sessionStorage.setItem(`${kind}-key`, form.elements.key.value.trim().replace(/\p{Cc}/gu, "\ufffd"));
    form.reset();
    then();
  });
}

export async function send(path, { kind = "api", body, signal = AbortSignal.timeout(DEADLINE_MS) } = {}) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  const key = keyFor(kind);
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal, cache: "no-store" };
  const response = await fetch(path, options);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error, key);
}

export const get = async (path, kind) => (await send(path, { kind })).json();
