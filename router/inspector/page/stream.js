// The right side: one stream, with its heading and tabs. It keeps itself up to date until it is closed.

import { go, linkTo } from "./address.js";
import { download, getJson } from "./api.js";
import { copy, copyButton, empty, fill, h, refill, toast } from "./dom.js";
import { drawFacts } from "./facts.js";
import { OutputTab } from "./output.js";
import { drawPrompt, drawRequest, whyNoPrompt } from "./prompt.js";
import { badges, count, duration, fullTime, number } from "./words.js";

export const TABS = { output: "Output", prompt: "Prompt", request: "Request", details: "Details" };
const POLL_MS = 500;

export class StreamView {
  #streams;
  #place;
  #closing = new AbortController();
  #detail = null;
  #listed; // the list's row when the detail was last asked for, as JSON
  #loading = false;
  #loadAgain = false;
  #timer;
  #prompt = null; // a promise, once a tab has needed it
  #tab = "output";
  #output = new OutputTab();
  #heading = h("div.heading");
  #summary = h("div.summary");
  #goneNotice = h("span.fault", "The server no longer has this stream.");
  #download = h("button", { onclick: () => this.download(), "aria-keyshortcuts": "d" }, "Download");
  #body = h("div.body");
  #buttons = {};
  #panels = {};
  #element;

  /** What is in `place` stays until this stream has loaded, so that stepping through the list is smooth. */
  constructor(key, streams, place) {
    this.key = key;
    this.#streams = streams;
    this.#place = place;
    for (const [name, label] of Object.entries(TABS)) {
      const [id, panel] = [`tab-${name}`, `panel-${name}`];
      const onclick = () => go(linkTo(key, name));
      this.#buttons[name] = h("button", { id, role: "tab", "aria-controls": panel, onclick }, label);
      this.#panels[name] = h("div.panel", { id: panel, role: "tabpanel", "aria-labelledby": id });
    }
    fill(this.#panels.output, this.#output.element);
    const link = h("button", { onclick: () => this.copyLink(), "aria-keyshortcuts": "c" }, "Copy link");
    const header = h("header", this.#heading, h("div.actions", link, this.#download), this.#summary);
    this.#element = h("article.stream", header, this.#body);
    place.ariaBusy = true;
    this.reload();
  }

  close() {
    this.#closing.abort();
    clearTimeout(this.#timer);
  }

  showTab(name) {
    const last = this.#tab;
    this.#tab = Object.hasOwn(TABS, name) ? name : "output";
    const movesFocus = this.#tab !== last && this.#body.contains(document.activeElement);
    for (const [other, button] of Object.entries(this.#buttons)) {
      button.ariaSelected = other === this.#tab;
      button.tabIndex = other === this.#tab ? 0 : -1;
      this.#panels[other].hidden = other !== this.#tab;
    }
    if (movesFocus) this.#buttons[this.#tab].focus();
    if (this.#detail) this.#drawTab();
  }

  focus() {
    const panel = this.#panels[this.#tab];
    const target = panel.isConnected ? (panel.querySelector(".scroller") ?? this.#buttons[this.#tab]) : null;
    (target ?? this.#place).focus();
  }

  copyLink() {
    copy(location.href, "link");
  }

  download() {
    if (!this.#detail?.row.recorded) return toast("This stream has no recording");
    download(this.key).catch((error) => toast(`The download failed. ${error.message}`));
  }

  listChanged() {
    if (JSON.stringify(this.#streams.get(this.key)) !== this.#listed) this.reload();
  }

  /** One load at a time, so that a late answer never replaces a newer one. */
  async reload() {
    this.#listed = JSON.stringify(this.#streams.get(this.key));
    this.#loadAgain = this.#loading;
    if (this.#loading) return;
    this.#loading = true;
    clearTimeout(this.#timer);
    const { signal } = this.#closing;
    const answer = await getJson("stream", this.key, signal).catch((error) => error);
    this.#loading = false;
    if (signal.aborted) return;
    if (!(answer instanceof Error)) this.#draw(answer);
    else if (!this.#detail) this.#enter(this.#drawFailure(answer));
    else if (answer.status === 404) this.#summary.append(this.#goneNotice);
    // To ask again won't mend a refusal. The next connection, or a change of its row, brings another try.
    const polls = this.#detail?.row.state === "streaming" && ![401, 403, 404].includes(answer.status);
    if (this.#loadAgain) this.reload();
    else if (polls) this.#timer = setTimeout(() => this.reload(), POLL_MS);
  }

  #enter(element) {
    const hadFocus = this.#place.contains(document.activeElement);
    this.#place.ariaBusy = false;
    if (element.isConnected) return;
    fill(this.#place, element);
    if (hadFocus) this.focus();
  }

  #drawFailure(error) {
    if (error.status === 404) {
      return empty("No such stream", h("code", this.key), " isn't running, and has no recording here.");
    }
    const retry = h("button", { onclick: () => this.reload() }, "Try again");
    return empty(
      "The stream couldn't be loaded",
      error.status ? error.message : "The server didn't answer.",
      retry,
    );
  }

  #draw(detail) {
    const { row } = (this.#detail = detail);
    this.#goneNotice.remove();
    this.#download.disabled = !row.recorded;
    refill(this.#heading, [row.title, row.troubles, row.state], () => [
      row.title ? h("h2", row.title) : h("h2.id", row.key),
      badges(row),
    ]);
    refill(this.#summary, row, () => summarize(row));
    const damaged = row.state === "damaged";
    refill(this.#body, damaged && row.error, () => {
      if (damaged) return empty("This file can't be read as a recording", h("span.fault", row.error));
      const onkeydown = (event) => this.#stepTab(event);
      return [
        h("div", { role: "tablist", onkeydown }, Object.values(this.#buttons)),
        Object.values(this.#panels),
      ];
    });
    if (!damaged) this.#output.show(detail, this.#streams.about);
    this.#drawTab();
    this.#enter(this.#element);
  }

  async #drawTab() {
    const [tab, detail] = [this.#tab, this.#detail];
    const panel = this.#panels[tab];
    if (tab === "output") return;
    if (tab === "details") return refill(panel, [detail.row, detail.settings], () => drawFacts(detail));
    if (!detail.has_prompt) {
      return refill(panel, detail.row.recorded, () => whyNoPrompt(detail.row, this.#streams.about, tab));
    }
    if (!this.#prompt) refill(panel, "loading", () => h("p.waiting", "Loading…"));
    try {
      const view = await (this.#prompt ??= getJson("prompt", this.key, this.#closing.signal));
      refill(panel, "loaded", () => (tab === "prompt" ? drawPrompt(view, detail.row) : drawRequest(view)));
    } catch (error) {
      this.#prompt = null;
      const retry = h("button", { onclick: () => this.#drawTab() }, "Try again");
      refill(panel, "failed", () => empty(`The ${tab} couldn't be loaded`, error.message, retry));
    }
  }

  #stepTab(event) {
    const names = Object.keys(TABS);
    const at = names.indexOf(this.#tab);
    const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % names.length, Home: 0, End: -1 }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    go(linkTo(this.key, names.at(to)), { passing: true });
  }
}

function summarize(row) {
  const cached = row.cached_tokens ? ` (${number(row.cached_tokens)} cached)` : "";
  const facts = [
    row.model ?? row.labels?.model,
    fullTime(row.started),
    row.duration > 0 && duration(row.duration),
    row.input_tokens > 0 && `${count(row.input_tokens, "token")} in${cached}`,
    row.output_tokens > 0 && `${number(row.output_tokens)} out`,
  ];
  return [
    h(
      "span.identity",
      row.title && h("code", row.key),
      copyButton("stream id", () => row.key, "Copy id"),
    ),
    facts.filter(Boolean).map((fact) => h("span", fact)),
    // The ending says it in full, but may be far down.
    row.state === "error" && h("span.fault", row.error),
  ];
}
