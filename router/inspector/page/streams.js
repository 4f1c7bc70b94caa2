// The rows that the server has sent, and the search over them. It touches no element.

const MOST_ROWS = 50_000; // a page may stay open on a busy server for days

export class Streams {
  /** `About`, once the server has sent it. */
  about = null;
  /** Newest first. */
  rows = [];
  /** `null` until the first update. */
  unread = null;
  unlisted = 0;
  #byKey = new Map();
  #unconfirmed = new Set();

  get(key) {
    return this.#byKey.get(key);
  }

  /** A connection sends the whole list anew. The old rows stay until it has, so that nothing flickers. */
  begin(about) {
    this.about = about;
    this.#unconfirmed = new Set(this.#byKey.keys());
  }

  apply({ rows, removed, unread, unlisted }) {
    Object.assign(this, { unread, unlisted });
    for (const key of removed) this.#byKey.delete(key);
    for (const row of rows) {
      this.#byKey.set(row.key, row);
      this.#unconfirmed.delete(row.key);
    }
    if (!unread) {
      for (const key of this.#unconfirmed) this.#byKey.delete(key);
      this.#unconfirmed.clear();
    }
    this.rows = [...this.#byKey.values()].sort((a, b) => b.started - a.started || (a.key < b.key ? -1 : 1));
    for (const row of this.rows.splice(MOST_ROWS)) this.#byKey.delete(row.key);
  }

  /** The rows that have every word of the query. */
  search(query) {
    const wanted = wordsOf(query).map((word) => [word.toLowerCase(), stem(word).toLowerCase()]);
    if (!wanted.length) return this.rows;
    return this.rows.filter((row) => wanted.every((forms) => forms.some((one) => textOf(row).includes(one))));
  }
}

/** The words of a query, less what gets pasted along with an id, as in `"call_id": "call_1",`. */
export function wordsOf(query) {
  return query
    .replace(/\b(?:[\w-]+[_-])?id\\?["']?\s*[:=]/gi, " ")
    .split(/[\s"'`“”‘’«»,;<>()[\]{}\\\p{Cf}]+/u)
    .map((word) => word.replace(/[.:?!]+$/, ""))
    .filter(Boolean);
}

/** What an id that a client saw has in common with ours. */
export function stem(word) {
  return word
    .replace(/^(?:.*\/)?(.+)\.jsonl$/i, "$1") // a recording's path
    .replace(/(.)_tr[0-9a-f]{12}$/i, "$1") // a call's id that leads back to its reply
    .replace(/^(?:rs|msg|fc|ctc|tsc|item)_([\w-]{8,})_\d+$/i, "$1"); // an item of a response
}

const texts = new WeakMap();

function textOf(row) {
  if (!texts.has(row)) {
    const calls = (row.calls ?? []).map((call) => [call.id, call.name, call.repairs, call.fault]);
    const labels = Object.values(row.labels ?? {});
    const fields = [row.key, row.title, row.model, row.error, row.ids, labels, calls];
    texts.set(row, fields.flat(3).join("\n").toLowerCase());
  }
  return texts.get(row);
}
