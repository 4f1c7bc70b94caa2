// A pane of tokens, for the raw output and the prompt: their borders, and a line about the one pointed at.

import { copyButton, fill, h } from "./dom.js";
import { LongText } from "./text.js";
import { PARTS, duration, number } from "./words.js";

const FLAGS = {
  marker: "special token",
  steered: "written by steering",
  dropped: "dropped",
  joined: "rest of the token before",
};

let borders = true;

export function toggleBorders() {
  borders = !borders;
  document.body.classList.toggle("no-borders", !borders);
  for (const button of document.querySelectorAll("button.borders")) button.ariaPressed = borders;
}

/** Its glyphs for newlines and tabs come from CSS, so they are neither found nor copied. */
export function tokenElement(token) {
  const classes = ["span.token", token.part, ...Object.keys(FLAGS).filter((flag) => token[flag])];
  const whitespace = (piece) => h(piece === "\n" ? "span.newline" : "span.tab", piece);
  const pieces = token.text.split(/([\n\t])/).map((piece, index) => (index % 2 ? whitespace(piece) : piece));
  return h([...classes, !token.text && "blank"].filter(Boolean).join("."), pieces);
}

export class TokenPane {
  #tokens;
  #text;
  #scroller;
  #readout = h("span.readout", { role: "status" });
  #current = -1;

  /** `tokens` are like `OutputToken`. `notes` are `{before, text}`, where `before` is an index of them. */
  constructor({ name, tokens, notes = [], legend = [] }) {
    this.#tokens = tokens;
    const notesAt = Map.groupBy(notes, ({ before }) => Math.min(before, tokens.length));
    const drawNotes = (index) => (notesAt.get(index) ?? []).map(({ text }) => h("span.note", text));
    this.#text = new LongText((_, index) => [...drawNotes(index), this.#draw(index)]);
    // One more piece, for the notes that follow the last token.
    this.#text.extend([...tokens.map((token) => token.text), ""]);

    // Not `pointerover`, which also fires when the keyboard scrolls a token under a resting pointer.
    const onpointermove = ({ target }) => {
      const token = target.closest("[data-index]");
      if (token) this.#mark(token);
    };
    const onkeydown = (event) => this.#step(event);
    const attributes = { role: "region", "aria-label": name, tabindex: 0, onpointermove, onkeydown };
    this.#scroller = h("div.scroller.tokens", attributes, this.#text.element);
    this.element = h(
      "section.pane",
      h(
        "header",
        h("h3", name),
        h("button.quiet.borders", { "aria-pressed": borders, onclick: toggleBorders }, "Token borders"),
        copyButton(name.toLowerCase(), () => this.#text.text),
      ),
      this.#scroller,
      h("footer", h("span.legend", legend.map(tokenElement)), this.#readout),
    );
    // The line shares its room with the legend, so it goes when it isn't needed.
    for (const type of ["pointerleave", "blur"])
      this.#scroller.addEventListener(type, () => fill(this.#readout));
  }

  /** Brings a token into the middle of the view, with the keyboard's focus. */
  jumpTo(index) {
    this.#scroller.focus({ preventScroll: true });
    this.#reveal(index, "center");
  }

  #draw(index) {
    if (index === this.#tokens.length) return null;
    const element = tokenElement(this.#tokens[index]);
    element.dataset.index = index;
    return element;
  }

  #reveal(index, block) {
    index = Math.max(0, Math.min(index, this.#tokens.length - 1));
    const element = this.#text.drawAround(index).querySelector(`[data-index="${index}"]`);
    if (!element) return;
    element.scrollIntoView({ block });
    this.#mark(element);
  }

  #step(event) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    this.#reveal(this.#current + by, "nearest");
  }

  #mark(element) {
    this.#scroller.querySelector(".current")?.classList.remove("current");
    element.classList.add("current");
    this.#current = Number(element.dataset.index);
    const token = this.#tokens[this.#current];
    const facts = [
      token.position !== undefined && `position ${number(token.position)}`,
      token.id === undefined ? "no id" : `id ${token.id}`,
      token.at !== undefined && `at ${duration(token.at)}`,
      PARTS[token.part],
      ...Object.keys(FLAGS).map((flag) => token[flag] && FLAGS[flag]),
      !token.text && "no text of its own",
    ];
    fill(this.#readout, facts.filter(Boolean).join(" · "));
  }
}
