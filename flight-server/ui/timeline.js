// The timeline of a query's tasks: a lane for each node, and in it a bar for each attempt at a task.
// Tasks that were lost, ran again or straggled have colours of their own, and are listed below it.

/** @import {Query, Span} from "./api.js" */
import { h } from "./dom.js";
import { byName, duration, exact, plural, ratio, sentence } from "./format.js";
import { panel, tag } from "./widgets.js";

/**
 * @typedef {"lost" | "retry" | "straggler" | "stopped" | "running" | "finished"} Kind
 * @typedef {{span: Span, endMs: number, kind: Kind, typicalMs: number}} Bar
 */

/** A straggler takes this many times as long as its stage's other tasks, and this share of the whole. */
const STRAGGLER_FACTOR = 2;
const STRAGGLER_SHARE = 0.2;
const SHORTEST_STRAGGLER_MS = 200;
/** Heights in pixels. The rows of a lane get thinner as more tasks run at once. */
const TALLEST_ROW = 20;
const THINNEST_ROW = 2;
const LANE_HEIGHT = 120;
const THINNEST_LABELLED_ROW = 15;
const MOST_LISTED_STRAGGLERS = 5;
const TICKS = [0, 0.25, 0.5, 0.75, 1];

/** @type {[Kind, string][]} */
const LEGEND = [
  ["running", "running"],
  ["finished", "finished"],
  ["stopped", "stopped"],
  ["straggler", "straggler"],
  ["lost", "lost"],
  ["retry", "ran again"],
];

/**
 * @template Item, Key
 * @param {Item[]} items
 * @param {(item: Item) => Key} keyOf
 */
function grouped(items, keyOf) {
  /** @type {Map<Key, Item[]>} */
  const groups = new Map();
  for (const item of items) {
    const group = groups.get(keyOf(item));
    if (group) group.push(item);
    else groups.set(keyOf(item), [item]);
  }
  return groups;
}

/**
 * @param {Query} query
 * @param {number} wholeMs
 * @returns {Bar[]}
 */
function barsOf({ timeline, elapsed_ms }, wholeMs) {
  /** @param {Span} span */
  const endOf = (span) => Math.max(span.start_ms, span.end_ms ?? elapsed_ms);
  /** @param {Span} span */
  const lengthOf = (span) => endOf(span) - span.start_ms;
  const shortestMs = Math.max(SHORTEST_STRAGGLER_MS, STRAGGLER_SHARE * wholeMs);
  return [...grouped(timeline, (span) => span.fragment).values()].flatMap((spans) => {
    // A task that was cut short says nothing of how long one takes.
    const whole = spans.filter(({ state }) => state === "finished" || state === "running");
    const lengths = whole.map(lengthOf).sort((a, b) => a - b);
    const typicalMs = lengths[Math.floor((lengths.length - 1) / 2)] ?? Infinity;
    return spans.map((span) => {
      const straggles = lengthOf(span) >= Math.max(shortestMs, STRAGGLER_FACTOR * typicalMs);
      /** @type {Kind} */
      let kind = span.state;
      // It had ended, but its worker was lost before its output counted.
      if (kind === "finished" && span.reason) kind = "lost";
      if (kind !== "lost" && span.attempt > 1) kind = "retry";
      else if (kind !== "lost" && straggles) kind = "straggler";
      return { span, endMs: endOf(span), kind, typicalMs };
    });
  });
}

/**
 * Gives each bar the first row that is free when it starts.
 * @param {Bar[]} bars
 */
function stack(bars) {
  /** @type {number[]} */
  const freeFromMs = [];
  const inOrder = bars.toSorted((a, b) => a.span.start_ms - b.span.start_ms);
  const stacked = inOrder.map((bar) => {
    const free = freeFromMs.findIndex((ms) => ms <= bar.span.start_ms);
    const row = free < 0 ? freeFromMs.length : free;
    freeFromMs[row] = Math.max(bar.endMs, bar.span.start_ms + 1);
    return { bar, row };
  });
  return { stacked, rows: freeFromMs.length };
}

/** @param {Span} span */
const nameOf = ({ task, fragment }) => `Task ${task} of fragment ${fragment}`;

/** @param {Bar} bar */
function describe({ span, endMs }) {
  const attempt = span.attempt > 1 ? `, attempt ${span.attempt},` : "";
  const outcome = `${span.state} after ${duration(endMs - span.start_ms)}`;
  const reason = span.reason ? ` ${sentence(span.reason)}` : "";
  return `${nameOf(span)}${attempt} on ${span.node}: ${outcome}.${reason}`;
}

/**
 * The retries and the worst stragglers in words, which a keyboard can reach too.
 * @param {Query} query
 * @param {Bar[]} bars
 * @param {number} firstMs
 */
function remarks({ retries }, bars, firstMs) {
  const stragglers = bars
    .filter(({ kind }) => kind === "straggler")
    .map((bar) => ({ ...bar, ms: bar.endMs - bar.span.start_ms }))
    .sort((a, b) => b.ms - a.ms)
    .slice(0, MOST_LISTED_STRAGGLERS);
  const lines = [
    ...retries.map(({ at_ms, text }) => {
      const when = h("span", { class: "muted" }, ` At ${duration(Math.max(0, at_ms - firstMs))}.`);
      return h("li", {}, tag("retry", "warning"), h("span", {}, text, when));
    }),
    ...stragglers.map(({ span, ms, typicalMs }) => {
      const took = `${nameOf(span)} ran for ${duration(ms)} on ${span.node}`;
      const text = `${took}; a typical task of that stage took ${duration(typicalMs)}.`;
      return h("li", {}, tag("straggler"), h("span", {}, text));
    }),
  ];
  return lines.length > 0 && h("ul", { class: "notes", tabindex: 0 }, lines);
}

/**
 * @param {Query} query
 * @param {number} selected The fragment whose tasks stand out.
 * @param {(id: number) => void} select
 */
export function timelinePanel(query, selected, select) {
  const { timeline, timeline_omitted: omitted } = query;
  const firstMs = timeline[0]?.start_ms ?? 0;
  if (timeline.length === 0) {
    return panel(
      { class: "timeline" },
      "Timeline",
      null,
      h("p", { class: "nothing" }, "No task has started."),
    );
  }
  const lastMs = timeline.reduce((ms, span) => Math.max(ms, span.end_ms ?? query.elapsed_ms), 0);
  const wholeMs = Math.max(1, lastMs - firstMs);
  const bars = barsOf(query, wholeMs);

  /** @param {string} node @param {Bar[]} own */
  function lane(node, own) {
    const { stacked, rows } = stack(own);
    const rowHeight = Math.max(THINNEST_ROW, Math.min(TALLEST_ROW, Math.floor(LANE_HEIGHT / rows)));
    const drawn = stacked.map(({ bar, row }) => {
      const { fragment, task, attempt, start_ms } = bar.span;
      const share = ratio(bar.endMs - start_ms, wholeMs);
      const props = {
        key: `${fragment} ${task} ${attempt}`,
        class: "span",
        title: describe(bar),
        "data-kind": bar.kind,
        "data-selected": fragment === selected,
        "--start": ratio(start_ms - firstMs, wholeMs).toFixed(4),
        "--share": share.toFixed(4),
        "--row": row,
        onclick: () => select(fragment),
      };
      const label = rowHeight >= THINNEST_LABELLED_ROW && [
        h("span", { class: "long" }, `Fragment ${fragment} · task ${task}`),
        h("span", { class: "short" }, `${fragment}.${task}`),
      ];
      return h("div", props, label);
    });
    const isLost = own.some(({ span }) => span.state === "lost");
    const name = h(
      "div",
      { class: "node" },
      h("strong", {}, node),
      h("span", { "data-lost": isLost }, isLost ? "lost" : plural(own.length, "task")),
    );
    const track = { class: "spans", "--rows": rows, "--row-height": `${rowHeight}px` };
    return h("div", { key: node, class: "lane" }, name, h("div", track, drawn));
  }

  const byNode = [...grouped(bars, ({ span }) => span.node)].sort(([a], [b]) => byName(a, b));
  const ticks = TICKS.map((share) => h("span", {}, share ? duration(share * wholeMs) : "0"));
  const kinds = new Set(bars.map(({ kind }) => kind));
  const legend = LEGEND.filter(([kind]) => kinds.has(kind)).map(([kind, label]) =>
    h("span", { class: "swatch", "data-kind": kind }, label),
  );
  const hint = [
    `The first task began ${duration(firstMs)} after the statement arrived. `,
    `The tasks of fragment ${selected} have the stronger colour.`,
    omitted > 0 && ` ${exact(omitted)} later tasks are not shown.`,
  ];
  return panel(
    { class: "timeline" },
    "Timeline",
    legend,
    h(
      "div",
      { class: "lanes" },
      h("div", { class: "axis" }, ticks),
      byNode.map((it) => lane(...it)),
    ),
    remarks(query, bars, firstMs),
    h("p", { class: "hint" }, h("span", {}, hint)),
  );
}
