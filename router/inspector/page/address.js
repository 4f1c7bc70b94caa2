// The open stream and tab are in the URL's fragment, as in `#stream=KEY&tab=prompt`. So each has a link.

export function address() {
  const fields = new URLSearchParams(location.hash.slice(1));
  return { key: fields.get("stream") || null, tab: fields.get("tab") ?? "output" };
}

export function linkTo(key, tab = address().tab) {
  const fields = new URLSearchParams(key === null ? {} : { stream: key });
  if (key !== null && tab !== "output") fields.set("tab", tab);
  return `#${fields}`;
}

/** A run of `passing` moves, as from holding a key, leaves one entry in the history. */
export function go(link, { passing = false } = {}) {
  if (link === (location.hash || "#")) return;
  if (passing && history.state?.passing) history.replaceState({ passing }, "", link);
  else history.pushState({ passing }, "", link);
  dispatchEvent(new HashChangeEvent("hashchange"));
}
