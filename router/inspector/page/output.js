// The Output tab: what the model wrote, beside the reasoning, answer and calls that it became.

import { copyButton, empty, fill, h, refill } from "./dom.js";
import { Prose } from "./text.js";
import { TokenPane } from "./tokens.js";
import { FAULTS, PARTS, REMARKS, REPAIRS, badge, endingInWords, lookUp } from "./words.js";

export class OutputTab {
  #raw = h("div.raw");
  #rawPane = null;
  #warnings = h("div");
  #reasoning = new Card("reasoning", "Reasoning");
  #answer = new Card("content", "Answer");
  #calls = [];
  #callsBox = h("div");
  #ending = h("div");
  #scroller = h("div.scroller.parts", { role: "region", "aria-label": "What it became", tabindex: 0 }, [
    this.#warnings,
    this.#reasoning.element,
    this.#answer.element,
    this.#callsBox,
    this.#ending,
  ]);
  element = h(
    "div.columns",
    this.#raw,
    h("section.pane", h("header", h("h3", "What it became")), this.#scroller),
  );

  show(detail, about) {
    const { row, output, remarks = [], calls = [], ending } = detail;
    refill(this.#raw, [output, remarks, !output && row], () => this.#drawRaw(detail, about));

    // A reader who is at the end of a live stream follows it.
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const follows = row.state === "streaming" && clientHeight && scrollHeight - scrollTop - clientHeight < 8;
    refill(this.#warnings, [remarks, detail.reads_otherwise, row], () => this.#drawWarnings(detail));
    this.#reasoning.show(detail.reasoning);
    this.#answer.show(detail.content);
    for (const card of this.#calls.splice(calls.length)) card.element.remove();
    calls.forEach((call, index) => {
      if (!this.#calls[index]) this.#callsBox.append((this.#calls[index] = new Card("call")).element);
      this.#calls[index].showCall(call);
    });
    refill(this.#ending, ending, () => drawEnding(ending));
    if (follows) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #drawRaw({ row, opening, output, remarks = [] }, about) {
    this.#rawPane = null;
    if (!output?.length) {
      return h("section.pane", h("header", h("h3", "Raw output")), whyNoOutput(row, output, about));
    }
    const parts = Object.entries(PARTS).map(([part, text]) => ({ part, text }));
    const flags = ["marker", "steered", "dropped"].map((flag) => ({ [flag]: true, text: flag }));
    const isUsed = ({ part, text }) => output.some((token) => (part ? token.part === part : token[text]));
    for (const token of output) token.at ??= 0;
    const notes = remarks.map(({ before, kind }) => ({ before, text: REMARKS[kind] }));
    if (opening) notes.unshift({ before: 0, text: `The prompt began this turn with: ${opening}` });
    this.#rawPane = new TokenPane({
      name: "Raw output",
      tokens: output,
      notes,
      legend: [...parts, ...flags].filter(isUsed),
    });
    return this.#rawPane.element;
  }

  #drawWarnings({ row, remarks = [], reads_otherwise }) {
    const jump = (index) => h("button.quiet", { onclick: () => this.#rawPane.jumpTo(index) }, "Show where");
    const sent = (row.calls ?? []).map((call) => `${call.name} (${call.id}, ${call.status})`).join(", ");
    return [
      row.troubles?.includes("damaged") &&
        h("p.notice", "This recording has lost its last line, so the stream may have gone on."),
      reads_otherwise &&
        h("p.notice", `This release reads the output otherwise. The calls at the time: ${sent || "none"}.`),
      remarks.map(({ kind, before }) => h("p.notice", `${REMARKS[kind]}.`, this.#rawPane && jump(before))),
    ];
  }
}

function whyNoOutput(row, output, about) {
  if (row.state === "refused") return empty("Nothing was written", "The request was refused.");
  if (output) return empty("Nothing was written", "The stream ended before its first token.");
  if (row.recorded) return empty("No raw output", "This recording holds only what the output became.");
  if (about?.folder) {
    return empty("Not recorded yet", "The raw output comes with the recording, once the stream has ended.");
  }
  return empty(
    "Not recorded",
    "Start the server with ",
    h("code", "--record DIR"),
    " to keep the raw output.",
  );
}

/** One part of the reply. It stays in place while its text grows, and so does a selection in it. */
class Card {
  #title = h("div.title");
  #remarks = h("div.remarks");
  #prose = new Prose();

  constructor(part, name) {
    const copy = copyButton(name?.toLowerCase() ?? "arguments", () => this.#prose.text);
    this.element = h(
      `article.card.${part}`,
      h("header", this.#title, copy),
      this.#prose.element,
      this.#remarks,
    );
    if (name) fill(this.#title, h("h4", name));
  }

  show(text) {
    this.element.hidden = !text;
    this.#prose.show(text ?? "");
  }

  /** The arguments are never parsed, which would round long integers and merge repeated keys. */
  showCall({ name, arguments: text, outcome, dropped }) {
    const { id, status, fault, repairs = [] } = outcome ?? {};
    this.#prose.show(text);
    this.element.classList.toggle("failed", Boolean(outcome) && status !== "ok");
    refill(this.#title, [name, outcome, dropped], () => [
      h("h4", "Call"),
      h("code.tool", name),
      outcome
        ? badge(status === "ok" ? "ok" : "bad_call", status)
        : !dropped && badge("streaming", "writing"),
      repairs.length > 0 && badge("repaired", "repaired"),
      dropped && badge("cut", "dropped"),
    ]);
    refill(this.#remarks, [outcome, dropped], () => [
      fault && h("p.fault", lookUp(FAULTS, fault) ?? fault, " It can't be run."),
      dropped && h("p", "No client got it: the request didn't allow it, or steering went back to before it."),
      repairs.map((repair) => h("p", h("code.repair", repair), " ", lookUp(REPAIRS, repair))),
      id &&
        h(
          "p.identity",
          h("code", id),
          copyButton("call id", () => id),
        ),
    ]);
  }
}

function drawEnding(ending) {
  if (!ending) return h("p.waiting", "The model is writing…");
  const { reason, cause, error, stop_sequence, fragment, status } = ending;
  const kind = { stop: "ok", error: "error" }[reason] ?? "cut";
  const quoted = (label, text) => text && h("p", label, h("code.quoted", text));
  return h(
    kind === "error" ? "article.card.ending.failed" : "article.card.ending",
    h(
      "header",
      h("div.title", h("h4", "Ending"), badge(kind, status ? "refused" : reason), cause && h("code", cause)),
    ),
    h("p", endingInWords(ending)),
    error && h("p.fault", error),
    quoted("Stop sequence: ", stop_sequence),
    quoted("Half a marker was left behind: ", fragment),
  );
}
