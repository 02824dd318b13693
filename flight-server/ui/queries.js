// The page that lists running, queued and recent queries. The server does the filtering, because
// only it has the whole of each statement.

/** @import {Cluster, QuerySummary} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Page} from "./main.js" */
/** @import {Column} from "./widgets.js" */
import { getQueries, isLive } from "./api.js";
import { h } from "./dom.js";
import { bytes, clock, duration, exact, plural, sentence } from "./format.js";
import {
  badge,
  empty,
  gauge,
  heading,
  panel,
  queryLink,
  searchBox,
  table,
  tag,
  withQueryLinks,
} from "./widgets.js";

/**
 * @param {string} text
 * @param {string} wanted
 * @returns {Child}
 */
function marked(text, wanted) {
  const at = wanted ? text.toLowerCase().indexOf(wanted.toLowerCase()) : -1;
  if (at < 0) return text;
  const end = at + wanted.length;
  return [text.slice(0, at), h("mark", {}, text.slice(at, end)), text.slice(end)];
}

/** @param {QuerySummary} query @param {string} wanted */
function statement(query, wanted) {
  const { sql, excerpt = sql, error, waiting, attempt, task_retries } = query;
  const isFromTheStart = excerpt.slice(0, sql.length) === sql;
  const text = h(
    "div",
    { class: "mono clip", title: sql },
    !isFromTheStart && "…",
    marked(excerpt, wanted),
  );
  const progress =
    query.state === "running" &&
    query.progress !== null &&
    gauge("Scanned", query.progress, { warns: false });
  const retried = [
    attempt > 1 && tag(`attempt ${attempt}`, "warning"),
    task_retries > 0 && tag(`${plural(task_retries, "task")} ran again`, "warning"),
  ];
  return [
    h("div", { class: "statement" }, text, retried, progress),
    error ? h("div", { class: "clip reason", title: error }, marked(error, wanted)) : null,
    waiting ? h("div", { class: "why" }, withQueryLinks(sentence(waiting))) : null,
  ];
}

/**
 * @param {"Started" | "Ended"} moment
 * @param {string} wanted
 * @returns {Column<QuerySummary>[]}
 */
const columns = (moment, wanted) => [
  ["Query", "id", (query) => queryLink(query.id)],
  ["State", "state", (query) => badge(query.state)],
  ["SQL", "wide", (query) => statement(query, wanted)],
  [moment, "number", (query) => clock(query.ended_at_ms ?? query.started_at_ms)],
  ["Elapsed", "number", (query) => duration(query.elapsed_ms)],
  ["Rows", "number", (query) => exact(query.rows)],
  ["Network", "number", (query) => bytes(query.network_bytes)],
];

/**
 * @param {string} filter As the address has it.
 * @param {() => void} refresh
 * @returns {Page}
 */
export function queriesPage(filter, refresh) {
  /** @type {QuerySummary[]} */
  let queries = [];
  /** The filter that `queries` is the answer to. */
  let wanted = "";

  /** @param {string} text */
  function setFilter(text) {
    filter = text;
    history.replaceState(null, "", text ? `#/?${new URLSearchParams({ q: text })}` : "#/");
    refresh();
  }

  /**
   * @param {string} title
   * @param {"Started" | "Ended"} moment
   * @param {QuerySummary[]} shown
   * @param {string} whenEmpty
   */
  function list(title, moment, shown, whenEmpty) {
    const tally = wanted ? `${shown.length} found` : shown.length;
    const body = shown.length
      ? table(columns(moment, wanted), shown, (query) => ({ key: query.id }))
      : h("p", { class: "nothing" }, wanted ? "No query matches the filter." : whenEmpty);
    return panel({ key: title, class: "queries" }, title, shown.length > 0 && tally, body);
  }

  /** @param {Cluster} cluster */
  function view(cluster) {
    if (queries.length === 0 && !wanted && !filter) {
      const advice = "Run one from the shell or any Flight SQL client, and it appears here.";
      const command = `flightx sql --connect ${cluster.url}`;
      return [heading("Queries"), empty("No queries yet", advice, command)];
    }
    const running = queries.filter(({ state }) => state === "running");
    const queued = queries.filter(({ state }) => state === "queued").reverse();
    const ended = queries.filter((query) => !isLive(query));
    return [
      heading("Queries", searchBox("Filter by SQL, id, state or error", filter, setFilter)),
      list("Running", "Started", running, "Nothing is running."),
      queued.length > 0 && list("Queued", "Started", queued, ""),
      list("Recent", "Ended", ended, "No query has ended yet."),
    ];
  }

  async function load() {
    const asked = filter.trim();
    const answer = await getQueries(asked);
    // The answer to an earlier keystroke may come last.
    if (asked !== filter.trim()) return;
    queries = answer;
    wanted = asked;
  }

  return { title: "Queries", tab: "Queries", load, view };
}
