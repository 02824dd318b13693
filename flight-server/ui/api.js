// The server's JSON routes and the shapes they answer with. docs/explain.md explains the figures.

/**
 * @typedef {object} Cluster
 * @property {string} version
 * @property {string} url
 * @property {number} uptime_ms
 * @property {number} running_queries
 * @property {number} queued_queries
 * @property {number} workers
 * @property {number} exchanges
 */

/**
 * @typedef {object} QuerySummary
 * @property {string} id
 * @property {string} sql
 * @property {"queued" | "running" | "finished" | "failed" | "cancelled"} state
 * @property {string | null} error
 * @property {number} started_at_ms
 * @property {number} elapsed_ms
 * @property {number} attempt
 * @property {number} rows
 * @property {number} network_bytes
 * @property {number | null} progress
 */

/** @typedef {QuerySummary & {verdict: Verdict | null, fragments: Fragment[]}} Query */

/**
 * @typedef {object} Verdict
 * @property {"client" | "network" | "fragment" | "none"} bottleneck
 * @property {number | null} fragment
 * @property {string} text
 * @property {string[]} skew
 */

/**
 * @typedef {object} Fragment
 * @property {number} id
 * @property {string} type
 * @property {number} tasks
 * @property {number} drivers
 * @property {number[]} sources
 * @property {boolean} subquery
 * @property {string} output_partitioning
 * @property {string[]} output_keys
 * @property {string[]} output_layout
 * @property {Operator} plan
 * @property {StageStats} [stats]
 */

/**
 * @typedef {object} Operator
 * @property {string} name
 * @property {string} detail
 * @property {Operator[]} children
 * @property {{rows: number, cpu_ms: number, notes?: string[]}} [stats]
 */

/**
 * @typedef {object} StageStats
 * @property {"busy" | "starved" | "backpressured" | "finished"} state
 * @property {number} wall_ms
 * @property {number} busy_ms
 * @property {number} waiting_for_core_ms
 * @property {number} blocked_on_input_ms
 * @property {number} blocked_on_output_ms
 * @property {number} output_rows
 * @property {number} output_pages
 * @property {number} output_bytes
 * @property {number} network_bytes
 * @property {number} peak_memory_bytes
 * @property {number} buffer_limit_bytes
 * @property {number} buffer_peak_bytes
 * @property {number} buffer_bytes
 * @property {number} buffer_fill
 * @property {number} buffer_fill_median
 * @property {number} buffer_fill_p95
 * @property {[number, number][]} fill_history
 * @property {TaskStats[]} task_stats
 */

/**
 * @typedef {object} TaskStats
 * @property {number} task
 * @property {string} node
 * @property {number} output_rows
 * @property {number} output_bytes
 * @property {number} network_bytes
 * @property {number} buffer_fill
 * @property {number[]} rows_by_consumer
 * @property {number[]} bytes_by_consumer
 */

/**
 * @typedef {object} Worker
 * @property {string} name
 * @property {string} url
 * @property {"active" | "draining" | "unreachable"} state
 * @property {number} cores
 * @property {string} version
 * @property {number} tasks
 * @property {number} buffered_bytes
 * @property {number} memory_bytes
 * @property {number | null} memory_limit_bytes
 * @property {number} rows_scanned
 * @property {number} rows_joined
 * @property {number} rows_aggregated
 */

/**
 * @typedef {object} Exchange
 * @property {string} name
 * @property {string} distribution
 * @property {string[]} keys
 * @property {boolean} retain
 * @property {string | null} query_id
 * @property {number} buffer_limit_bytes
 * @property {number} buffered_bytes
 * @property {string | null} error
 * @property {Partition[]} partitions
 */

/**
 * @typedef {object} Partition
 * @property {number} partition
 * @property {string} node
 * @property {string} state
 * @property {number} readers
 * @property {number} rows_in
 * @property {number} rows_out
 * @property {number} buffered_bytes
 * @property {number} spilled_bytes
 */

const TIMEOUT_MS = 5000;

/** The server answered, but not with success. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function request(path, options) {
  // Relative to the page, so that a proxy may add a prefix. `fetch` refuses an address with a
  // password in it, which the page's own may have.
  const url = new URL(`api/${path}`, location.origin + location.pathname);
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(url, { ...options, signal, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error ?? `HTTP status ${response.status}`);
}

/** @param {string} path */
const get = async (path) => (await request(path)).json();

/** @returns {Promise<Cluster>} */
export const getCluster = () => get("cluster");

/** @returns {Promise<QuerySummary[]>} */
export const getQueries = async () => (await get("queries")).queries;

/** @returns {Promise<Worker[]>} */
export const getWorkers = async () => (await get("workers")).workers;

/** @returns {Promise<Exchange[]>} */
export const getExchanges = async () => (await get("exchanges")).exchanges;

/**
 * @param {string} id
 * @returns {Promise<Query | null>} `null` if the server does not know the query.
 */
export async function getQuery(id) {
  try {
    return await get(`queries/${encodeURIComponent(id)}`);
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) return null;
    throw error;
  }
}

/** @param {string} id */
export async function killQuery(id) {
  const headers = { "x-flightx-request": "1" };
  await request(`queries/${encodeURIComponent(id)}/kill`, { method: "POST", headers });
}

/** @param {QuerySummary} query */
export const isLive = (query) => query.state === "running" || query.state === "queued";
