// The Prompt and Request tabs. Both show a `PromptView`.

import { linkTo } from "./address.js";
import { copyButton, empty, h } from "./dom.js";
import { Prose } from "./text.js";
import { TokenPane, tokenElement } from "./tokens.js";
import { count, number } from "./words.js";

export function whyNoPrompt(row, about, what) {
  const flag = h("code", "--record-prompts");
  if (row.recorded) {
    return empty(`No ${what} in this recording`, "A server keeps it only if it is started with ", flag, ".");
  }
  if (about?.folder) {
    return empty(
      "Not recorded yet",
      `Once the stream has ended, the ${what} is here if the server has `,
      flag,
      ".",
    );
  }
  const both = [h("code", "--record DIR"), " and ", flag];
  return empty("Not recorded", "Start the server with ", both, ` to keep the ${what}.`);
}

export function drawPrompt({ pieces, ids = [], markers = [], departure }, row) {
  if (!pieces) {
    const refused = "The request was refused before it had one.";
    const why =
      row.state === "refused" ? refused : "The upstream rendered it, so it never passed through here.";
    return empty("No prompt", why, " The Request tab has the body.");
  }
  const special = new Set(markers);
  const shared = departure?.shared ?? Infinity;
  const tokens = pieces.map((text, position) => {
    const id = ids[position];
    return { text, position, id, marker: special.has(id), part: position >= shared ? "fresh" : null };
  });
  const note = departure?.within ? "Departs from the last turn here" : "New since the last turn";
  const pane = new TokenPane({
    name: "Prompt",
    tokens,
    notes: departure ? [{ before: shared, text: note }] : [],
    legend: [{ marker: true, text: "marker" }, ...(departure ? [{ part: "fresh", text: "not shared" }] : [])],
  });
  const size = count(tokens.length, "token");
  const alone = h(
    "p.departure",
    `${size}. No earlier turn of this conversation is recorded with its prompt.`,
  );
  return h("div.stack", departure ? drawDeparture(departure, tokens, pane) : alone, pane.element);
}

function drawDeparture({ key, shared, total, within, instead }, tokens, pane) {
  // The last turn's tokens come as text alone, so neither side shows which are special.
  const before = tokens.slice(Math.max(0, shared - 6), shared);
  const side = (name, next) => [
    h("dt", name),
    h(
      "dd.tokens",
      h(
        "span.before",
        before.map(({ text }) => tokenElement({ text })),
      ),
      h(
        "span.after",
        next.length ? next.map((text) => tokenElement({ text, part: "fresh" })) : h("i", "ends"),
      ),
    ),
  ];
  const own = tokens.slice(shared, shared + Math.max(instead.length, 8)).map((token) => token.text);
  const verdict = within
    ? [
        h("b", `Departs from the last turn's ${within} after ${count(shared, "token")}.`),
        ` A cache can't reuse the other ${number(total - shared)} of that turn's ${number(total)}.`,
      ]
    : [
        h("b", `Begins with all ${count(total, "token")} of the last turn.`),
        ` A cache can reuse them, and ${number(tokens.length - shared)} are new.`,
      ];
  const onclick = () => pane.jumpTo(shared);
  return h(
    within ? "section.departure.departs" : "section.departure",
    h(
      "header",
      h("p", verdict),
      h(
        "button.jump",
        { onclick, "aria-keyshortcuts": "g" },
        within ? "Go to the departure" : "Go to what is new",
      ),
      h("a.button", { href: linkTo(key, within ?? "prompt") }, "Open the last turn"),
    ),
    within && h("dl", side("Last turn", instead), side("This prompt", own)),
  );
}

export function drawRequest({ route, body }) {
  if (!body) return empty("No body", "The request had none, or was refused before it was read.");
  const indented = indent(body);
  const prose = new Prose().show(indented ?? body);
  const onclick = ({ currentTarget: button }) => {
    button.ariaPressed = button.ariaPressed !== "true";
    prose.show(button.ariaPressed === "true" ? indented : body);
  };
  return h(
    "section.pane",
    h(
      "header",
      h("h3", "Request body", route && h("code", route)),
      indented ? h("button.quiet", { "aria-pressed": true, onclick }, "Indent") : h("span", "Not valid JSON"),
      copyButton("request body", () => body),
    ),
    h("div.scroller.code", { role: "region", "aria-label": "Request body", tabindex: 0 }, prose.element),
  );
}

/** Changes only the space between JSON's tokens, so long integers and repeated keys stay as they came. */
function indent(json) {
  let depth = 0;
  // The depth is capped, or a body of nothing but brackets would grow with its square.
  const newline = () => `\n${"  ".repeat(Math.min(depth, 24))}`;
  const respace = (token) => {
    if (token === "{" || token === "[") depth += 1;
    if (token === "}" || token === "]") depth -= 1;
    if (["{", "[", ","].includes(token)) return token + newline();
    if (["}", "]"].includes(token)) return newline() + token;
    return token === ":" ? ": " : token.trim();
  };
  try {
    JSON.parse(json);
    return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, respace);
  } catch {
    return null;
  }
}
