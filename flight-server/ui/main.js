// Picks the page that the address names, keeps it fresh, and says so when the server drains or is
// out of reach. What a page shows is its own business.

/** @import {Cluster} from "./api.js" */
/** @import {Child} from "./dom.js" */
import { getCluster, Refusal } from "./api.js";
import { h, render } from "./dom.js";
import { exchangesPage } from "./exchanges.js";
import { clock, duration } from "./format.js";
import { queriesPage } from "./queries.js";
import { queryPage } from "./query.js";
import { empty } from "./widgets.js";
import { workersPage } from "./workers.js";

/**
 * @typedef {object} Page
 * @property {string} title
 * @property {string} tab The title of the tab that it belongs under.
 * @property {() => Promise<void>} load Fetches what `view` shows.
 * @property {(cluster: Cluster) => Child} view Called only after a `load` has succeeded.
 */

const BUSY_POLL_MS = 500;
const IDLE_POLL_MS = 1000;

let page = route();
let loaded = false;
/** @type {Cluster | null} */
let cluster = null;
/** Why the last refresh failed. @type {string | null} */
let outage = null;
let refreshedAtMs = 0;
/** Counts refreshes, so that one which has been overtaken can tell. */
let turn = 0;
let timer = 0;

/** @returns {Page} */
function route() {
  const [path = "", search] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id] = path.split("/");
  const parameters = new URLSearchParams(search);
  if (section === "queries" && id) return queryPage(decode(id), parameters.get("fragment"), draw);
  if (section === "" || section === "queries")
    return queriesPage(parameters.get("q") ?? "", refresh);
  if (section === "workers") return workersPage();
  if (section === "exchanges") return exchangesPage(id ? decode(id) : null, draw);
  const view = () => empty("No such page", h("a", { href: "#/" }, "See the queries"));
  return { title: "No such page", tab: "", load: async () => {}, view };
}

/** @param {string} segment */
function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  try {
    const [latest] = await Promise.all([getCluster(), page.load()]);
    if (mine !== turn) return;
    cluster = latest;
    loaded = true;
    outage = null;
    refreshedAtMs = Date.now();
  } catch (error) {
    if (mine !== turn) return;
    outage =
      error instanceof Refusal
        ? `The server refused the request: ${error.message}.`
        : "The server cannot be reached.";
  }
  const busy = outage === null && cluster !== null && cluster.running_queries > 0;
  if (!document.hidden) timer = setTimeout(refresh, busy ? BUSY_POLL_MS : IDLE_POLL_MS);
  draw();
}

function draw() {
  document.title = `${page.title} · flightx`;
  document.body.classList.toggle("stale", outage !== null);
  fill("tabs", [
    tab("Queries", "#/", cluster && cluster.running_queries + cluster.queued_queries),
    tab("Workers", "#/workers", cluster && cluster.workers),
    tab("Exchanges", "#/exchanges", cluster && cluster.exchanges),
  ]);
  fill("server", cluster && serverLine(cluster));
  const age = loaded ? ` This page shows what it last said, at ${clock(refreshedAtMs)}.` : "";
  const isDraining = cluster?.state === "draining";
  const why = isDraining ? " It was draining." : "";
  fill("outage", outage && h("p", {}, h("strong", {}, outage), `${why}${age} Retrying…`));
  fill("draining", isDraining && !outage && drainingNotice());
  document.body.classList.toggle("draining", isDraining);
  fill("page", loaded && cluster && h("div", { key: page.title }, page.view(cluster)));
}

/**
 * @param {string} id
 * @param {Child} content
 */
function fill(id, content) {
  render(/** @type {HTMLElement} */ (document.getElementById(id)), content);
}

/**
 * @param {string} title
 * @param {string} href
 * @param {number | null} count
 */
function tab(title, href, count) {
  const tally = count ? h("span", { class: "tally" }, count) : null;
  return h("a", { href, "aria-current": page.tab === title && "page" }, title, tally);
}

function drainingNotice() {
  const meaning = " It takes no new queries, and stops when those that run have ended.";
  return h("p", {}, h("strong", {}, "The server is draining."), meaning);
}

/** @param {Cluster} cluster */
function serverLine({ url, version, uptime_ms }) {
  return [
    h("span", { class: "address mono", title: `Up for ${duration(uptime_ms)}` }, url),
    h("span", {}, `v${version}`),
  ];
}

addEventListener("hashchange", () => {
  page = route();
  loaded = false;
  draw();
  refresh();
});
addEventListener("resize", draw);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refresh();
});
draw();
refresh();
