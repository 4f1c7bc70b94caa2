// Talks to the server. router/inspector/views.py describes what comes back.

const BASE = new URL("api/", import.meta.url);
const STORED_KEY = `thinkroute.key ${BASE.pathname}`; // one origin may mount several apps

let adminKey = "";
try {
  adminKey = sessionStorage.getItem(STORED_KEY) ?? "";
} catch {
  // The browser blocks storage. The key is then asked for after each reload.
}

export const hasKey = () => adminKey !== "";

export function setKey(key) {
  adminKey = key;
  try {
    if (key) sessionStorage.setItem(STORED_KEY, key);
    else sessionStorage.removeItem(STORED_KEY);
  } catch {
    // As above.
  }
}

/** Throws an error that has the `status`, if the server answered at all. */
async function request(route, key, signal) {
  const url = new URL(route, BASE);
  if (key !== null) url.searchParams.set("id", key);
  // `fetch` takes a header as bytes, and throws on any character past U+00FF.
  const bytes = String.fromCharCode(...new TextEncoder().encode(adminKey));
  const headers = adminKey ? { Authorization: `Bearer ${bytes}` } : {};
  const response = await fetch(url, { headers, signal, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function getJson(route, key, signal) {
  const text = await (await request(route, key, signal)).text();
  // A 64-bit seed doesn't fit a number. A reviver is slow, so it runs only if there may be one.
  return JSON.parse(text, /[:,[]-?\d{16,}[,}\]]/.test(text) ? keepLongInteger : undefined);
}

function keepLongInteger(_, value, context) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && context ? JSON.rawJSON(context.source) : value;
}

/** A plain link couldn't send the admin key. */
export async function download(key) {
  const href = URL.createObjectURL(await (await request("recording", key)).blob());
  Object.assign(document.createElement("a"), { href, download: `${key}.jsonl` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** The list's events as `[name, data]`, until the connection closes. `EventSource` can't send the key. */
export async function* events() {
  const response = await request("streams", null);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  try {
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      const frames = (rest + read.value).split("\n\n");
      rest = frames.pop();
      for (const frame of frames) {
        // Not `.`, which stops at U+2028, and JSON leaves that unescaped.
        const [, name, data] = frame.match(/(?:^|\n)event: (\w+)\ndata: ([^\n]*)/) ?? [];
        if (name) yield [name, JSON.parse(data)];
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}
