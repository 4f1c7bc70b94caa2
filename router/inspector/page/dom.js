// Builds elements. Every string becomes a text node with its hidden characters spelled out, so nothing
// that a model or a client wrote can become markup, or reorder the text around it.

export const byId = (id) => document.getElementById(id);

// Controls, bidi marks and all else that has no glyph. What only joins or styles an emoji is left alone.
const HIDDEN = new RegExp(
  String.raw`(?![\n\t])(?!(?<=\p{Emoji})\uFE0F)(?!(?<=\p{Emoji}\uFE0F?)\u200D\p{Extended_Pictographic})` +
    String.raw`([\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u00A0])`,
  "gu",
);

const spell = (character) => `‹U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`;

/** The text with each hidden character spelled out, as in `‹U+202E›`. */
export const spelledOut = (text) => text.replace(HIDDEN, spell);

/** The same as nodes, where such a character is marked so that it can't be taken for its spelling. */
export function textNodes(text) {
  const mark = (character) => h("span.hidden-character", { "data-character": character }, spell(character));
  return text.split(HIDDEN).map((piece, index) => (index % 2 ? mark(piece) : new Text(piece)));
}

/** `h("a.big.red", {href, onclick}, "text", child, [more])`. Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else element.setAttribute(name, value);
    }
  }
  return add(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  return add(element, children);
}

function add(element, children) {
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) textNodes(String(child)).forEach((node) => element.append(node));
  }
  return element;
}

const drawnFrom = new WeakMap();

/** Fills the element with `build()`, but only if `data` has changed, which spares focus and selection. */
export function refill(element, data, build) {
  const signature = JSON.stringify(data) ?? "";
  if (drawnFrom.get(element) === signature) return;
  drawnFrom.set(element, signature);
  fill(element, build());
}

/** What stands where something is missing. */
export const empty = (title, ...advice) => h("div.empty", h("h3", title), h("p", advice));

let toastTimer;

export function toast(message) {
  fill(byId("toast"), message);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(byId("toast")), 3000);
}

export async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP, which is usual inside a company, a page has only the older way.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      event.stopPropagation();
    };
    addEventListener("copy", supply, true);
    const copied = document.execCommand("copy");
    removeEventListener("copy", supply, true);
    if (!copied) return toast("The browser didn't allow copying");
  }
  toast(`Copied the ${what}`);
}

/** `text` is a function, since a live stream's text grows after its button is made. */
export function copyButton(what, text, caption = "Copy") {
  const label = `Copy the ${spelledOut(what)}`;
  return h("button.quiet.copy", { "aria-label": label, onclick: () => copy(text(), what) }, caption);
}
