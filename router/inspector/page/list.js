// The list of streams. Only the rows in view exist as elements, so its length costs nothing.

import { go, linkTo } from "./address.js";
import { byId, fill, h, refill } from "./dom.js";
import { badges, count, number, shortTime } from "./words.js";

const ROW_HEIGHT = 54; // as in list.css
const SPARE_ROWS = 6;

export class List {
  #view = byId("list");
  #canvas = byId("rows");
  #rows = [];
  #elements = new Map();
  #selected = null;
  #mustReveal = false; // a link may select a row before that has arrived
  #newer = 0; // how many rows have arrived above the view
  #serial = 0;

  constructor() {
    this.#view.addEventListener("scroll", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(this.#view);
    byId("newer").addEventListener("click", () => {
      this.#scrollTo(0);
      this.focus();
    });
  }

  /** Shows the result of another search, from its top. */
  reset(rows) {
    this.#rows = rows;
    this.#scrollTo(0);
  }

  /** Shows the same search after a change. What the reader is looking at stays where it is. */
  update(rows) {
    const top = this.#view.scrollTop;
    const shift = this.#shiftOfAnchor(rows);
    this.#rows = rows;
    this.#newer = Math.max(0, this.#newer + shift);
    this.#scrollTo(Math.max(0, top + shift * ROW_HEIGHT));
  }

  select(key) {
    if (key === this.#selected) return;
    this.#selected = key;
    this.#mustReveal = key !== null;
    this.#draw();
  }

  /** Opens the stream that is so many rows further down, or the first in view if none is open. */
  step(rows) {
    const from = this.#indexOf(this.#selected);
    const first = Math.ceil(this.#view.scrollTop / ROW_HEIGHT);
    const to = from < 0 && Number.isFinite(rows) ? first : from + rows;
    const row = this.#rows[Math.max(0, Math.min(to, this.#rows.length - 1))];
    if (!row) return;
    this.#mustReveal = true;
    go(linkTo(row.key), { passing: true });
    this.#draw();
  }

  get rowsInView() {
    return Math.floor(this.#view.clientHeight / ROW_HEIGHT);
  }

  focus() {
    this.#view.focus();
  }

  #indexOf(key) {
    return key === null ? -1 : this.#rows.findIndex((row) => row.key === key);
  }

  /** By how many places the row that must hold still moves. At the top of an idle list, none must. */
  #shiftOfAnchor(rows) {
    const first = Math.floor(this.#view.scrollTop / ROW_HEIGHT);
    const inView = this.#rows.slice(first, first + this.rowsInView + 1);
    const pointedAt = inView.filter((row) => this.#elements.get(row.key)?.matches(":hover"));
    const selected = inView.filter((row) => row.key === this.#selected);
    for (const anchor of [...pointedAt, ...selected, ...(this.#view.scrollTop ? inView : [])]) {
      const index = rows.findIndex((row) => row.key === anchor.key);
      if (index >= 0) return index - first - inView.indexOf(anchor);
    }
    return 0;
  }

  #scrollTo(top) {
    const height = this.#rows.length * ROW_HEIGHT;
    if (top >= height) top = Math.max(0, height - this.#view.clientHeight);
    // A short list gets room below, or it couldn't scroll to hold a row still.
    this.#canvas.style.height = `${Math.max(height, top && top + this.#view.clientHeight)}px`;
    // Even to set the same value would stop a scroll that is under way.
    if (top !== this.#view.scrollTop) this.#view.scrollTop = top;
    this.#draw();
  }

  #reveal() {
    const top = this.#indexOf(this.#selected) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.#view;
    if (top < 0 || !clientHeight) return;
    this.#mustReveal = false;
    this.#view.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW_HEIGHT - clientHeight));
  }

  #draw() {
    if (this.#mustReveal) this.#reveal();
    const above = Math.floor(this.#view.scrollTop / ROW_HEIGHT);
    const start = Math.max(0, above - SPARE_ROWS);
    const rows = this.#rows.slice(start, above + this.rowsInView + SPARE_ROWS);

    // A row keeps its element, or a click would be lost if an update came while the button was down.
    const old = this.#elements;
    this.#elements = new Map(rows.map(({ key }) => [key, old.get(key) ?? this.#newElement(key)]));
    for (const [key, element] of old) if (!this.#elements.has(key)) element.remove();
    rows.forEach((row, offset) => {
      const element = this.#elements.get(row.key);
      refill(element, row, () => describe(row));
      element.style.top = `${(start + offset) * ROW_HEIGHT}px`;
      element.ariaSelected = row.key === this.#selected;
      element.ariaPosInSet = start + offset + 1;
      element.ariaSetSize = this.#rows.length;
      const there = this.#canvas.children[offset] ?? null;
      if (there !== element) this.#canvas.insertBefore(element, there);
    });
    this.#view.setAttribute("aria-activedescendant", this.#elements.get(this.#selected)?.id ?? "");

    this.#newer = Math.min(this.#newer, above);
    byId("newer").hidden = !this.#newer;
    fill(byId("newer"), `↑ ${number(this.#newer)} newer`);
  }

  #newElement(key) {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return; // these open another tab or window
      event.preventDefault();
      this.focus();
      go(linkTo(key));
    };
    const href = linkTo(key, "output");
    return h("a.row", { id: `row-${this.#serial++}`, role: "option", tabindex: -1, href, onclick });
  }
}

function describe(row) {
  const tools = [...new Set(row.calls?.map((call) => call.name))].join(", ");
  const summary = row.error ?? (tools || row.model || row.labels?.model);
  const name = row.title ? h("span.name", row.title.slice(0, 200)) : h("span.name.id", row.key);
  return [
    h("div", name, h("time", shortTime(row.started))),
    h(
      "div",
      badges(row),
      h(tools && !row.error ? "span.summary.tools" : "span.summary", summary?.slice(0, 200)),
      row.output_tokens > 0 && h("span", count(row.output_tokens, "token")),
    ),
  ];
}
