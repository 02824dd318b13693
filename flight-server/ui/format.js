// Numbers as short text with their units, and other small matters of wording.

const grouped = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/** Every digit: 1,234,567. @param {number} n */
export const exact = (n) => grouped.format(n);

/** Three digits: 1.23M. @param {number} n */
export const count = (n) => (n < 10_000 ? exact(n) : compact.format(n));

/**
 * @param {number} n
 * @param {string} noun
 */
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** @param {number} share */
export const percent = (share) => `${Math.round(share * 100)}%`;

/**
 * `part / whole`, and 0 when there is no whole.
 * @param {number} part
 * @param {number} whole
 */
export const ratio = (part, whole) => (whole > 0 ? part / whole : 0);

/** Three digits, as EXPLAIN writes them. @param {number} n */
export function bytes(n) {
  let unit = 0;
  for (; n >= 1024 && unit < BYTE_UNITS.length - 1; unit++) n /= 1024;
  const decimals = unit === 0 || n >= 100 ? 0 : n >= 10 ? 1 : 2;
  return `${n.toFixed(decimals)} ${BYTE_UNITS[unit]}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms > 0 && ms < 0.5) return "<1 ms";
  if (ms < 999.5) return `${Math.round(ms)} ms`;
  if (ms < 59_950) return `${(ms / 1000).toFixed(1)} s`;
  const seconds = Math.round(ms / 1000);
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours === 0) return `${minutes} min ${seconds % 60} s`;
  if (hours < 24) return `${hours} h ${minutes % 60} min`;
  return `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

/** The local time of day, after the date unless that is today. @param {number} epochMs */
export function clock(epochMs) {
  const date = new Date(epochMs);
  const time = date.toTimeString().slice(0, 8);
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} ${time}`;
}

/**
 * A distribution as EXPLAIN writes it: HASH [a, b].
 * @param {string} kind
 * @param {string[]} keys
 */
export const distribution = (kind, keys) => (keys.length ? `${kind} [${keys.join(", ")}]` : kind);

/** A clause of the server's as a sentence of its own. @param {string} clause */
export function sentence(clause) {
  const stop = clause.endsWith(".") ? "" : ".";
  // A node's name keeps its case.
  if (/^\w+-\d/.test(clause)) return clause + stop;
  return clause.charAt(0).toUpperCase() + clause.slice(1) + stop;
}

/** Orders worker-2 before worker-10. */
export const byName = new Intl.Collator("en", { numeric: true }).compare;
