// Starts the page: it follows the server's list, opens the stream that the URL names, and binds the keys.

import { address, go, linkTo } from "./address.js";
import { events, hasKey, setKey } from "./api.js";
import { byId, empty, fill, h, spelledOut } from "./dom.js";
import { Finder } from "./finder.js";
import { StreamView, TABS } from "./stream.js";
import { Streams } from "./streams.js";
import { toggleBorders } from "./tokens.js";

const RECONNECT_MS = 1500;

const streams = new Streams();
const finder = new Finder(streams);
let view = null;

function route() {
  if (!streams.about) return; // the key may have yet to be entered
  const { key, tab } = address();
  if (key !== view?.key) {
    view?.close();
    view = key === null ? null : new StreamView(key, streams, byId("stream"));
  }
  if (!view) {
    byId("stream").ariaBusy = false;
    const keys = [
      h("kbd", "/"),
      " searches, ",
      h("kbd", "j"),
      " and ",
      h("kbd", "k"),
      " step through the list, and ",
    ];
    fill(byId("stream"), empty("Choose a stream", keys, h("kbd", "?"), " shows every key."));
  }
  view?.showTab(tab);
  const listHadFocus = byId("finder").contains(document.activeElement);
  document.body.classList.toggle("reading", key !== null);
  // In a narrow window, the stream has just taken the list's place.
  if (listHadFocus && !byId("finder").checkVisibility({ visibilityProperty: true })) view.focus();
  finder.list.select(key);
  document.title = `${key === null ? "" : `${spelledOut(key)} · `}thinkroute inspector`;
}

function showConnection(kind, text) {
  byId("connection").className = kind;
  if (byId("connection").textContent !== text) fill(byId("connection"), text);
}

function connected(about) {
  streams.begin(about);
  const live = about.folder ? "Live, recording" : "Live, not recording";
  showConnection("online", about.live ? live : `Folder: ${about.folder}`);
  byId("unlock").hidden = true;
  byId("workspace").hidden = false;
  byId("lock").hidden = !hasKey();
  view?.reload();
  route();
}

async function askForKey(refusal) {
  // A 401's message is for API clients, and speaks of headers.
  fill(byId("refusal"), refusal.status === 403 ? refusal.message : hasKey() && "That isn't the admin key.");
  setKey("");
  showConnection("locked", "Locked");
  byId("workspace").hidden = byId("lock").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
  await new Promise((resolve) => byId("unlock").addEventListener("submit", resolve, { once: true }));
  setKey(byId("key").value.trim());
  byId("key").value = "";
  fill(byId("refusal"));
}

async function follow() {
  for (;;) {
    let problem = "";
    try {
      for await (const [name, data] of events()) {
        if (name === "error") break;
        if (name === "about") connected(data);
        if (name === "update") {
          streams.apply(data);
          finder.update();
          view?.listChanged();
        }
      }
    } catch (error) {
      if (error.status === 401 || error.status === 403) {
        await askForKey(error);
        continue;
      }
      if (error.status) problem = ` ${error.message}`;
    }
    showConnection("offline", `Offline, trying again.${problem}`);
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}

/** The list is beside the stream or, in a narrow window, behind it. */
function backToList() {
  if (!byId("finder").checkVisibility({ visibilityProperty: true })) go(linkTo(null));
  finder.list.focus();
}

const showTab = (name) => view && go(linkTo(view.key, name), { passing: true });

const KEYS_ANYWHERE = {
  "/": () => {
    backToList();
    byId("search").focus();
    byId("search").select();
  },
  "?": () => byId("help").showModal(),
  Escape: backToList,
  j: () => finder.list.step(1),
  k: () => finder.list.step(-1),
  f: () => finder.nextFilter(),
  b: toggleBorders,
  c: () => view?.copyLink(),
  d: () => view?.download(),
  g: () => document.querySelector(".panel:not([hidden]) .jump")?.click(),
  t: () => byId("theme").click(),
  ...Object.fromEntries(Object.keys(TABS).map((name, index) => [index + 1, () => showTab(name)])),
};

const KEYS_IN_LIST = {
  ...KEYS_ANYWHERE,
  ArrowDown: () => finder.list.step(1),
  ArrowUp: () => finder.list.step(-1),
  PageDown: () => finder.list.step(finder.list.rowsInView),
  PageUp: () => finder.list.step(-finder.list.rowsInView),
  Home: () => finder.list.step(-Infinity),
  End: () => finder.list.step(Infinity),
  Enter: () => (view ? view.focus() : finder.list.step(1)),
};

const KEYS_IN_SEARCH = {
  ArrowDown: KEYS_IN_LIST.ArrowDown,
  ArrowUp: KEYS_IN_LIST.ArrowUp,
  Enter: () => {
    finder.list.focus();
    finder.openFirst();
  },
  Escape: () => (byId("search").value ? finder.clearSearch() : finder.list.focus()),
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (byId("workspace").hidden || byId("help").open) return;
  const inList = event.target === document.body || byId("list").contains(event.target);
  const keys = event.target === byId("search") ? KEYS_IN_SEARCH : inList ? KEYS_IN_LIST : KEYS_ANYWHERE;
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key]();
});

addEventListener("hashchange", route);
byId("back").addEventListener("click", backToList);
byId("show-help").addEventListener("click", () => byId("help").showModal());
byId("close-help").addEventListener("click", () => byId("help").close());
byId("unlock").addEventListener("submit", (event) => event.preventDefault());
byId("lock").addEventListener("click", () => {
  setKey("");
  location.reload(); // which also forgets all that was read with it
});
follow();
