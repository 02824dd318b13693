// The page that lists the live workers.

/** @import {Cluster, Worker} from "./api.js" */
/** @import {Page} from "./main.js" */
/** @import {Column} from "./widgets.js" */
import { getWorkers } from "./api.js";
import { h } from "./dom.js";
import { bytes, exact } from "./format.js";
import { badge, empty, facts, gauge, heading, table } from "./widgets.js";

/** @type {Column<Worker>[]} */
const COLUMNS = [
  ["Worker", "", (worker) => h("strong", {}, worker.name)],
  ["State", "", (worker) => badge(worker.state)],
  ["Address", "", (worker) => h("span", { class: "mono" }, worker.url)],
  ["Version", "", (worker) => worker.version],
  ["Cores", "number", (worker) => worker.cores],
  ["Tasks", "number", (worker) => worker.tasks],
  ["Memory", "number", memory],
  ["Buffered", "number", (worker) => bytes(worker.buffered_bytes)],
  ["Rows scanned", "number", (worker) => exact(worker.rows_scanned)],
  ["Joined", "number", (worker) => exact(worker.rows_joined)],
  ["Aggregated", "number", (worker) => exact(worker.rows_aggregated)],
];

/** @param {Worker} worker */
function memory({ memory_bytes: used, memory_limit_bytes: limit }) {
  if (!limit) return bytes(used);
  return gauge("Memory", used / limit, { text: `${bytes(used)} of ${bytes(limit)}` });
}

/** @returns {Page} */
export function workersPage() {
  /** @type {Worker[]} */
  let workers = [];

  /** @param {(worker: Worker) => number} measure */
  const total = (measure) => workers.reduce((sum, worker) => sum + measure(worker), 0);

  /** @param {Cluster} cluster */
  function view(cluster) {
    if (workers.length === 0) {
      const advice = "Start one on any machine that sees the data under the same path.";
      const command = `flightx worker --join ${cluster.url}`;
      return [heading("Workers"), empty("No workers have joined", advice, command)];
    }
    const list = table(COLUMNS, workers, (worker) => worker.url);
    return [
      heading("Workers"),
      facts([
        ["Workers", workers.length],
        ["Cores", total((worker) => worker.cores)],
        ["Tasks", total((worker) => worker.tasks)],
        ["Buffered", bytes(total((worker) => worker.buffered_bytes))],
        ["Rows scanned", exact(total((worker) => worker.rows_scanned))],
      ]),
      h("section", { class: "panel workers" }, list),
    ];
  }

  async function load() {
    workers = await getWorkers();
  }

  return { title: "Workers", tab: "Workers", load, view };
}
