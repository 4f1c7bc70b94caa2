// How the page says things: names, explanations, numbers and times.

import { h } from "./dom.js";

export const TROUBLES = {
  bad_call: "Bad call",
  repaired: "Repaired",
  cut: "Cut",
  rescued: "Rescued",
  error: "Error",
  refused: "Refused",
  damaged: "Damaged",
};

export const FAULTS = {
  cut: "The stream ended inside this call.",
  unfinished: "Its arguments break off, or can be read in two ways.",
  invalid_json: "Its arguments aren't a JSON object.",
  rejected: "Its arguments break the strict tool's schema, or need a repair that is off or unsafe.",
};

export const REPAIRS = {
  missing_marker: "A marker was missing.",
  doubled_marker: "A marker came twice.",
  misspelt_marker: "A marker was misspelt.",
  misspelt_key: "The markup around a key was misspelt.",
  mangled_name: "The tool's name had quotes, a namespace or a number.",
  garbled_header: "The message's header was missing or garbled.",
  unclosed_value: "A value had no closer.",
  unclosed_call: "The call had no closer.",
  spare_closer: "A value's closer came twice.",
  stray_tag: "A closing tag stood where none belongs.",
  text_in_block: "Text stood between the block's opener and the call.",
  sibling_form: "The call was in another model's format.",
  unmarked_call: "The call had no markers.",
  missing_arguments: "The arguments were absent.",
  misplaced_arguments: "The arguments were in the wrong place.",
  string_arguments: "The arguments were a JSON string.",
  doubled_braces: "The arguments had doubled braces.",
  control_character: "A JSON string had a raw newline or tab.",
  stray_backslash: "A backslash started no escape.",
  unquoted_string: "A string lacked its quotes.",
  missing_comma: "A comma was missing.",
};

export const REMARKS = {
  early_end: "Rescued: the model ended its turn without an answer",
  loop: "Rescued: the reasoning went round in a loop",
  rewind: "Steering went back, and the model wrote again",
};

export const PARTS = { reasoning: "reasoning", content: "answer", call: "call", framing: "framing" };

const REASONS = {
  stop: "The model ended its turn.",
  length: "The token limit cut it short.",
  cancelled: "It was cancelled before the model had finished.",
  error: "It ended in an error.",
};

const CAUSES = {
  context: "The model's context ran out.",
  idle: "The engine sent nothing for too long.",
  too_long: "The prompt was too long.",
  refused: "The engine didn't take the request.",
  busy: "The engine was busy.",
  unavailable: "The engine couldn't be reached.",
  owner_lost: "The replica that ran it died.",
  filtered: "A moderation step cut it.",
};

/** A file may hold any name, even `constructor`, and a later release may add some. */
export const lookUp = (table, name) => (Object.hasOwn(table, name) ? table[name] : undefined);

export function endingInWords({ reason, cause, status, stop_sequence }) {
  if (status) return `The request was refused with status ${status}.`;
  if (stop_sequence) return "The model wrote a stop sequence.";
  return lookUp(CAUSES, cause) ?? REASONS[reason];
}

export const badge = (kind, text) => h(`span.badge.${kind}`, text);

export function badges({ state, troubles = [] }) {
  const all = troubles.map((trouble) => badge(trouble, TROUBLES[trouble]));
  return state === "streaming" ? [badge("streaming", "Streaming"), ...all] : all;
}

export const number = new Intl.NumberFormat("en").format;
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const TODAY = new Intl.DateTimeFormat([], { ...CLOCK, second: "2-digit" });
const EARLIER = new Intl.DateTimeFormat([], { ...DAY, ...CLOCK });
const OTHER_YEAR = new Intl.DateTimeFormat([], { ...DAY, year: "numeric" });
const FULL = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "long", hourCycle: "h23" });

function time(seconds, formatFor) {
  const date = new Date(seconds * 1000);
  return Number.isNaN(date.getTime()) ? "" : formatFor(date).format(date).replace(/\s/g, " ");
}

export const fullTime = (seconds) => time(seconds, () => FULL);

export function shortTime(seconds) {
  const now = new Date();
  return time(seconds, (date) => {
    if (date.toDateString() === now.toDateString()) return TODAY;
    return date.getFullYear() === now.getFullYear() ? EARLIER : OTHER_YEAR;
  });
}
