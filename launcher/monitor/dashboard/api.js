// Calls to the launcher. URLs are relative, so the page also works under a proxy's prefix.

const DEADLINE_MS = 4000;

export class Refusal extends Error {
  constructor(status, message, code) {
    super(message);
    this.noKeyOpens = code === "admin_key_required"; // The cluster has no admin key.
    this.needsKey = (status === 401 || status === 403) && !this.noKeyOpens;
  }
}

// `kind` is "api" or "admin". Each key stands in for the other, since the admin key opens every route.
export function keyFor(kind) {
  return [kind, "api", "admin"].map((each) => sessionStorage.getItem(`${each}-key`)).find((key) => key != null);
}

export function onKeyEntered(kind, form, then) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem(`${kind}-key`, form.elements.key.value.trim());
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
  throw new Refusal(response.status, reply?.error?.message ?? `HTTP ${response.status}`, reply?.error?.code);
}

export const get = async (path, kind) => (await send(path, { kind })).json();
