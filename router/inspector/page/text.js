// Text of any length. It is cut into blocks, and only those near the view are drawn piece by piece. The
// others are plain text, so the browser can still find, select and copy all of it.

import { h, spelledOut, textNodes } from "./dom.js";

// A piece weighs its length, and a little for its element. A block ends at the first line's end after
// the usual weight, or anywhere after the most.
const USUAL_WEIGHT = 2_000;
const MOST_WEIGHT = 10_000;
const PIECE_WEIGHT = 4;

// The browser's search loses its match if the text is replaced. So blocks stay as they are from Ctrl-F
// until the reader comes back to the page.
let finding = false;
addEventListener("keydown", (event) => (finding = (event.ctrlKey || event.metaKey) && event.key === "f"));
for (const type of ["focus", "pointerdown"]) addEventListener(type, () => (finding = false));

export class LongText {
  element = h("div.text", { oncopy: (event) => this.#copySelection(event) });
  #pieces = [];
  #blocks = new Map(); // for each element, which pieces it holds
  #last = null;
  #drawPiece;
  #observer = new IntersectionObserver((entries) => this.#follow(entries), { scrollMargin: "600px" });

  /** `drawPiece(text, index)` gives a piece's nodes. */
  constructor(drawPiece = textNodes) {
    this.#drawPiece = drawPiece;
  }

  get text() {
    return this.#pieces.join("");
  }

  /** Adds pieces, and touches none that are there. */
  extend(pieces) {
    const grown = new Map(); // for each block, its first new piece
    for (const piece of pieces) {
      const limit = this.#pieces.at(-1)?.endsWith("\n") ? USUAL_WEIGHT : MOST_WEIGHT;
      if (!this.#last || this.#last.weight > limit) this.#openBlock();
      if (!grown.has(this.#last)) grown.set(this.#last, this.#pieces.length);
      this.#last.end = this.#pieces.push(piece);
      this.#last.weight += piece.length + PIECE_WEIGHT;
    }
    for (const [block, start] of grown) {
      block.element.append(this.#render(block, start));
      // A guess, for the scroll bar, until the browser has laid the block out.
      const lines = block.element.textContent.split("\n").length + block.weight / 200;
      block.element.style.containIntrinsicBlockSize = `auto ${Math.round(lines * 20)}px`;
    }
    return this;
  }

  /** Draws the block of this piece now, and returns its element. */
  drawAround(index) {
    const block = [...this.#blocks.values()].find(({ end }) => index < end) ?? this.#last;
    this.#setDrawn(block, true);
    return block.element;
  }

  #openBlock() {
    const start = this.#pieces.length;
    this.#last = { element: h("div.block"), start, end: start, weight: 0, drawn: start === 0 };
    this.#blocks.set(this.#last.element, this.#last);
    this.element.append(this.#last.element);
    this.#observer.observe(this.#last.element);
  }

  #render(block, start) {
    const pieces = this.#pieces.slice(start, block.end);
    if (!block.drawn) return new Text(pieces.map(spelledOut).join(""));
    const fragment = new DocumentFragment();
    const nodes = pieces.flatMap((piece, offset) => this.#drawPiece(piece, start + offset));
    for (const node of nodes) if (node) fragment.append(node);
    return fragment;
  }

  #setDrawn(block, drawn) {
    if (block.drawn === drawn) return;
    block.drawn = drawn;
    block.element.replaceChildren(this.#render(block, block.start));
  }

  #follow(entries) {
    const { anchorNode, focusNode, isCollapsed } = getSelection();
    for (const { target, isIntersecting } of entries) {
      const block = this.#blocks.get(target);
      // The first block is always drawn, so that a short text never flashes plain.
      const wanted = isIntersecting || block.start === 0;
      const endsSelection = !isCollapsed && (target.contains(anchorNode) || target.contains(focusNode));
      if (!finding && !endsSelection) this.#setDrawn(block, wanted);
      else if (wanted !== block.drawn) setTimeout(() => this.#askAgain(target), 500);
    }
  }

  #askAgain(element) {
    this.#observer.unobserve(element);
    if (element.isConnected) this.#observer.observe(element);
  }

  /** Copies the text itself, without our notes and spellings, and with no line break between blocks. */
  #copySelection(event) {
    const range = getSelection().rangeCount ? getSelection().getRangeAt(0) : null;
    if (!range || range.collapsed || !this.element.contains(range.commonAncestorContainer)) return;
    const copied = range.cloneContents();
    // A block that is wholly inside may be plain, where only its pieces tell a spelling from real text.
    const blocks = [...this.#blocks.values()].filter(({ element }) => range.intersectsNode(element));
    blocks.slice(1, -1).forEach(({ start, end }, index) => {
      copied.children[index + 1].textContent = this.#pieces.slice(start, end).join("");
    });
    for (const note of copied.querySelectorAll(".note")) note.remove();
    for (const mark of copied.querySelectorAll("[data-character]")) mark.replaceWith(mark.dataset.character);
    event.clipboardData.setData("text/plain", copied.textContent);
    event.preventDefault();
  }
}

/** Text without tokens, which may grow while it is read. */
export class Prose {
  element = h("div");
  text = "";
  #long = null;

  show(text) {
    if (!this.#long || !text.startsWith(this.text)) {
      this.#long = new LongText();
      this.text = "";
      this.element.replaceChildren(this.#long.element);
    }
    this.#long.extend(text.slice(this.text.length).match(/[^\n]{1,400}\n?|\n/gu) ?? []);
    this.text = text;
    return this;
  }
}
