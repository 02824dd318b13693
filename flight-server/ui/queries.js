// The page that lists running and recent queries.

/** @import {Cluster, QuerySummary} from "./api.js" */
/** @import {Page} from "./main.js" */
/** @import {Column} from "./widgets.js" */
import { getQueries, isLive } from "./api.js";
import { h } from "./dom.js";
import { bytes, clock, duration, exact } from "./format.js";
import { badge, empty, gauge, heading, panel, queryLink, table } from "./widgets.js";

/** @type {Column<QuerySummary>[]} */
const COLUMNS = [
  ["Query", "id", (query) => queryLink(query.id)],
  ["State", "state", (query) => badge(query.state)],
  ["SQL", "wide", statement],
  ["Started", "number", (query) => clock(query.started_at_ms)],
  ["Elapsed", "number", (query) => duration(query.elapsed_ms)],
  ["Rows", "number", (query) => exact(query.rows)],
  ["Network", "number", (query) => bytes(query.network_bytes)],
];

/** @param {QuerySummary} query */
function statement(query) {
  const text = h("div", { class: "mono clip", title: query.sql }, query.sql);
  const progress =
    query.state === "running" &&
    query.progress !== null &&
    gauge("Scanned", query.progress, { warns: false });
  return [
    h("div", { class: "statement" }, text, progress),
    query.error ? h("div", { class: "clip reason", title: query.error }, query.error) : null,
  ];
}

/**
 * @param {() => void} redraw
 * @returns {Page}
 */
export function queriesPage(redraw) {
  /** @type {QuerySummary[]} */
  let queries = [];
  let filter = "";

  const search = h("input", {
    type: "search",
    placeholder: "Filter by SQL, id or state",
    "aria-label": "Filter the queries",
    oninput: (event) => {
      filter = /** @type {HTMLInputElement} */ (event.target).value.trim().toLowerCase();
      redraw();
    },
  });

  /**
   * @param {string} title
   * @param {QuerySummary[]} all
   * @param {string} whenEmpty
   */
  function list(title, all, whenEmpty) {
    const shown = all.filter((query) =>
      [query.id, query.state, query.sql].some((text) => text.toLowerCase().includes(filter)),
    );
    const tally = filter ? `${shown.length} of ${all.length}` : all.length;
    const body = shown.length
      ? table(COLUMNS, shown, (query) => query.id)
      : h("p", { class: "nothing" }, all.length ? "No query matches the filter." : whenEmpty);
    return panel({ key: title, class: "queries" }, title, all.length > 0 && tally, body);
  }

  /** @param {Cluster} cluster */
  function view(cluster) {
    if (queries.length === 0) {
      const advice = "Run one from the shell or any Flight SQL client, and it appears here.";
      const command = `flightx sql --connect ${cluster.url}`;
      return [heading("Queries"), empty("No queries yet", advice, command)];
    }
    const ended = queries.filter((query) => !isLive(query));
    return [
      heading("Queries", search),
      list("Running", queries.filter(isLive), "Nothing is running."),
      list("Recent", ended, "No query has ended yet."),
    ];
  }

  async function load() {
    queries = await getQueries();
  }

  return { title: "Queries", tab: "Queries", load, view };
}
