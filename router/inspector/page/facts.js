// The Details tab: a stream's ids, usage and settings.

import { copyButton, h } from "./dom.js";
import { duration, fullTime, lookUp, number } from "./words.js";

const LABELS = { request_id: "Request id", key: "Key name" };

export function drawFacts({ row, dialect, settings = {} }) {
  const { model, ...labels } = row.labels ?? {};
  const ids = [
    ["Stream id", row.key],
    ...Object.entries(labels).map(([name, value]) => [lookUp(LABELS, name) ?? name, value]),
    ...(row.ids ?? []).map((id) => ["Other id", id]),
    ...(row.calls ?? []).map((call) => [`Call of ${call.name}`, call.id]),
  ];
  const copyable = ([name, id]) => [name, [h("code", id), copyButton(name.toLowerCase(), () => id)]];
  const known = (value, format) => (value === undefined ? null : format(value));
  return h(
    "div.scroller.facts",
    { role: "region", "aria-label": "Details", tabindex: 0 },
    table("Ids", ids.map(copyable)),
    table("Stream", [
      ["Model", row.model ?? model],
      ["Dialect", dialect],
      ["Started", fullTime(row.started)],
      ["Took", known(row.duration, duration)],
      ["State", row.state],
    ]),
    table("Usage", [
      ["Input tokens", known(row.input_tokens, number)],
      ["Cached tokens", known(row.cached_tokens, number)],
      ["Output tokens", known(row.output_tokens, number)],
      ["Reasoning tokens", known(row.reasoning_tokens, number)],
    ]),
    table(
      "Settings",
      Object.entries(settings).map(([name, value]) => [name, h("code", JSON.stringify(value))]),
    ),
  );
}

function table(title, entries) {
  const lines = entries.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]);
  return h("section", h("h3", title), lines.length ? h("dl", lines) : h("p", "None known"));
}
