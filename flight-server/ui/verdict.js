// The top of a query's page: why it waits, failed or is slow, and what else stands out in it.

/** @import {Query, Retry, Verdict} from "./api.js" */
/** @import {Child} from "./dom.js" */
import { h } from "./dom.js";
import { duration, plural, sentence } from "./format.js";
import { failure, panel, reveal, tag, withQueryLinks } from "./widgets.js";

/**
 * @typedef {{label: string, text: string, show: (() => void) | null}} Note
 * @typedef {(fragment: number, part?: string) => void} ShowStage `part` is a selector in its panel.
 */

const FINDING_LABELS = { hot_key: "hot key", spill: "spill", estimate: "estimate" };

/**
 * One note for each reason, since a lost worker may have had hundreds of tasks.
 * @param {Retry[]} retries
 * @returns {Note[]}
 */
function retryNotes(retries) {
  const reasons = new Set(retries.map(({ reason }) => reason));
  return [...reasons].flatMap((reason) => {
    const alike = retries.filter((retry) => retry.reason === reason);
    const ofTasks = alike.filter(({ task }) => task !== null);
    const texts = new Set(alike.filter(({ task }) => task === null).map(({ text }) => text));
    if (ofTasks.length > 1)
      texts.add(`${plural(ofTasks.length, "task")} ran again, because ${reason}.`);
    else ofTasks.forEach(({ text }) => texts.add(text));
    return [...texts].map((text) => ({ label: "retry", text, show: () => reveal(".timeline") }));
  });
}

/**
 * @param {Verdict} verdict
 * @param {ShowStage} showStage
 * @returns {Note[]}
 */
function findingNotes({ findings, skew }, showStage) {
  const found = findings.map(({ kind, fragment, operator, text }) => {
    const part = operator === null ? ".matrix" : `[data-operator="${operator}"]`;
    return { label: FINDING_LABELS[kind], text, show: () => showStage(fragment, part) };
  });
  return [...found, ...skew.map((text) => ({ label: "skew", text, show: null }))];
}

/**
 * Until it is expanded, the list has the first note of each kind, which is the largest.
 * @param {Note[]} notes
 * @param {boolean} isExpanded
 * @param {() => void} toggle
 */
function noteList(notes, isExpanded, toggle) {
  const firsts = notes.filter((note) => notes.find(({ label }) => label === note.label) === note);
  const hidden = notes.length > 3 ? notes.length - firsts.length : 0;
  const items = (isExpanded || hidden === 0 ? notes : firsts).map(({ label, text, show }) =>
    h(
      "li",
      { "data-note": label },
      tag(label, "warning"),
      h("span", {}, text, " ", show && h("button", { class: "link", onclick: show }, "Show")),
    ),
  );
  const more = isExpanded ? "Fewer findings" : `${hidden} more`;
  return [
    notes.length > 0 && h("ul", { class: "notes" }, items),
    hidden > 0 && h("button", { class: "link rest", onclick: toggle }, more),
  ];
}

/**
 * @param {ShowStage} showStage
 * @param {() => void} redraw
 * @returns {(query: Query) => Child}
 */
export function outcomePanels(showStage, redraw) {
  let isExpanded = false;

  function toggle() {
    isExpanded = !isExpanded;
    redraw();
  }

  /** @param {Verdict} verdict @param {Child} notes */
  function verdictPanel({ text, bottleneck, cause, fragment, window_ms }, notes) {
    const [headline, ...reasons] = text.split(". ");
    const show = () => fragment !== null && showStage(fragment);
    const aside = [
      window_ms !== null && h("span", {}, `Over the last ${duration(window_ms)}`),
      fragment !== null &&
        h("button", { class: "link", onclick: show }, `Show fragment ${fragment}`),
    ];
    const props = { class: "verdict", "data-bottleneck": bottleneck, "data-cause": cause };
    return panel(props, headline, aside, h("p", {}, reasons.join(". ")), notes);
  }

  return ({ state, error, waiting, verdict, retries }) => {
    const found = verdict ? findingNotes(verdict, showStage) : [];
    const notes = noteList([...retryNotes(retries), ...found], isExpanded, toggle);
    // A verdict on a query that does not run would be about an attempt that is over.
    if (waiting) {
      const title = state === "queued" ? "Why it is queued" : "Why it waits";
      const why = h("p", {}, withQueryLinks(sentence(waiting)));
      return panel({ class: "waiting", "data-state": "queued" }, title, null, why, notes);
    }
    const title = state === "cancelled" ? "Cancelled" : "Error";
    const errorPanel = (/** @type {Child} */ rest) =>
      error && panel({ class: "error", "data-state": state }, title, null, failure(error), rest);
    if (verdict) return [errorPanel(null), verdictPanel(verdict, notes)];
    const none = h(
      "p",
      { class: "muted" },
      state === "running" ? "No task has reported yet." : "None.",
    );
    return errorPanel(notes) || panel({ class: "verdict" }, "Verdict", null, none, notes);
  };
}
