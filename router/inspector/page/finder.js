// The left side: the search box and the filters, which decide what the list shows.

import { address, go, linkTo } from "./address.js";
import { byId, empty, fill, h, refill } from "./dom.js";
import { List } from "./list.js";
import { stem, wordsOf } from "./streams.js";
import { TROUBLES, count, number } from "./words.js";

const FILTERS = { all: "All", ...TROUBLES };

export class Finder {
  list = new List();
  #streams;
  #search = byId("search");
  #filter = "all";
  #buttons = {};
  #counts = {};
  #found = [];

  constructor(streams) {
    this.#streams = streams;
    this.#search.addEventListener("input", () => this.list.reset(this.#find()));
    // Every filter is always there, since one that appeared would push the list down.
    for (const [name, label] of Object.entries(FILTERS)) {
      const onclick = () => this.#choose(name === this.#filter ? "all" : name);
      this.#buttons[name] = h(`button.${name}`, { onclick }, h("span", label), " ", h("b"));
    }
    fill(byId("filters"), Object.values(this.#buttons));
  }

  update() {
    this.list.update(this.#find());
  }

  nextFilter() {
    const names = Object.keys(FILTERS);
    const later = names.slice(names.indexOf(this.#filter) + 1);
    this.#choose(later.find((name) => this.#counts[name]) ?? "all");
  }

  clearSearch() {
    this.#search.value = "";
    this.list.reset(this.#find());
  }

  /** Unless the arrows have opened another match already. */
  openFirst() {
    if (this.#found.some((row) => row.key === address().key)) return;
    const key = this.#found[0]?.key ?? this.#typedKey();
    if (key) go(linkTo(key));
  }

  /** A recording that is too old to be listed can still be opened by its id. */
  #typedKey() {
    const words = wordsOf(this.#search.value);
    return this.#streams.unlisted && words.length === 1 ? stem(words[0]) : null;
  }

  #choose(filter) {
    this.#filter = filter;
    this.list.reset(this.#find());
  }

  #find() {
    const matches = this.#streams.search(this.#search.value);
    const counts = (this.#counts = { all: matches.length });
    for (const row of matches) for (const name of row.troubles ?? []) counts[name] = (counts[name] ?? 0) + 1;
    for (const [name, button] of Object.entries(this.#buttons)) {
      button.ariaPressed = name === this.#filter;
      button.classList.toggle("none", !counts[name]);
      refill(button.lastChild, counts[name], () => number(counts[name] ?? 0));
    }
    const passes = (row) => this.#filter === "all" || row.troubles?.includes(this.#filter);
    this.#found = matches.filter(passes);

    const { rows, unread, unlisted, about } = this.#streams;
    const total = count(rows.length, "stream");
    const tally = [
      this.#found.length === rows.length ? total : `${number(this.#found.length)} of ${total}`,
      unread && `reading ${number(unread)} more`,
      unlisted && `${number(unlisted)} older not listed`,
    ];
    fill(byId("tally"), tally.filter(Boolean).join(" · "));
    const cause = [!rows.length, !matches.length, unread !== 0, this.#typedKey(), about];
    refill(byId("no-rows"), this.#found.length ? null : cause, () => !this.#found.length && this.#whyNone());
    return this.#found;
  }

  #whyNone() {
    const { rows, unread, about } = this.#streams;
    if (unread !== 0) return empty("Reading the recordings…");
    if (this.#counts.all) {
      const showAll = h("button", { onclick: () => this.#choose("all") }, "Show all");
      return empty("No stream has this trouble", showAll);
    }
    if (rows.length) {
      const key = this.#typedKey();
      return empty(
        "No stream matches",
        "Search by the id of a reply, request or call, or by a key's name, a model, a tool or a title. ",
        key && h("a", { href: linkTo(key) }, "Look for an older recording with this id"),
      );
    }
    const flag = h("code", "--record DIR");
    if (!about.live) {
      const folder = h("code", about.folder);
      return empty("No recordings", folder, " has none yet. A server writes them with ", flag, ".");
    }
    const advice = !about.folder && [" Start the server with ", flag, " to keep them and their raw output."];
    return empty("No streams yet", "Each one shows here as it begins.", advice);
  }
}
