// The server's JSON routes and the shapes they answer with. docs/explain.md explains the figures.

/**
 * @typedef {object} Cluster
 * @property {"active" | "draining"} state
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
 * @property {string} [excerpt] In a search: the SQL around the match.
 * @property {string | null} waiting Why it does not run now, as a clause.
 * @property {string | null} error
 * @property {string | null} exchange The named exchange that it fills.
 * @property {number} started_at_ms
 * @property {number | null} ended_at_ms
 * @property {number} elapsed_ms
 * @property {number} attempt
 * @property {number} task_retries
 * @property {number} rows
 * @property {number} network_bytes
 * @property {number | null} progress
 */

/**
 * @typedef {object} QueryDetails
 * @property {Verdict | null} verdict
 * @property {Fragment[]} fragments Each at the index of its id.
 * @property {Retry[]} retries
 * @property {Span[]} timeline In the order of their starts.
 * @property {number} timeline_omitted
 */

/** @typedef {QuerySummary & QueryDetails} Query */

/**
 * @typedef {object} Retry
 * @property {number} at_ms
 * @property {number | null} fragment
 * @property {number | null} task Both are `null` if the whole query ran again.
 * @property {string} reason
 * @property {string} text
 */

/**
 * One attempt at a task. Times count from the statement's arrival.
 * @typedef {object} Span
 * @property {number} fragment
 * @property {number} task
 * @property {number} attempt
 * @property {string} node
 * @property {number} start_ms
 * @property {number | null} end_ms
 * @property {"running" | "finished" | "lost" | "stopped"} state
 * @property {string | null} reason
 */

/**
 * @typedef {object} Finding
 * @property {"hot_key" | "spill" | "estimate"} kind
 * @property {number} fragment
 * @property {number | null} operator Its place among the fragment's operators, from the top.
 * @property {string} text
 */

/**
 * @typedef {object} Verdict
 * @property {"client" | "network" | "fragment" | "none"} bottleneck
 * @property {number | null} fragment
 * @property {string} text
 * @property {string} cause
 * @property {number | null} window_ms
 * @property {string[]} skew
 * @property {Finding[]} findings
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
 * @property {{exchange: string, distribution: string, partitions: number}} [serves]
 * @property {Operator} plan
 * @property {StageStats} [stats]
 */

/**
 * @typedef {object} Operator
 * @property {string} name
 * @property {string} detail
 * @property {Operator[]} children
 * @property {number} estimated_rows
 * @property {{rows: number, cpu_ms: number, spilled_bytes: number, notes?: string[]}} [stats]
 */

/**
 * @typedef {object} StageStats
 * @property {"busy" | "starved" | "backpressured" | "finished"} state
 * @property {number} wall_ms
 * @property {number} busy_ms
 * @property {number} waiting_for_core_ms
 * @property {number} blocked_on_input_ms
 * @property {number} waiting_for_storage_ms
 * @property {number} waiting_for_filters_ms
 * @property {number} blocked_on_output_ms
 * @property {number} spilled_bytes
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
 * @property {number} busy_ms
 * @property {number} waiting_for_core_ms
 * @property {number} spilled_bytes
 * @property {number} peak_memory_bytes
 * @property {number} input_rows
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
 * @property {number | null} silent_ms For how long its heartbeats have been overdue.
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
 * @typedef {object} GoneWorker
 * @property {string} name
 * @property {string} url
 * @property {"lost" | "drained"} state
 * @property {number} at_ms
 * @property {string | null} reason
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
 * @property {Record<string, number>} states
 * @property {number[]} attention The partitions that failed or are not being read, worst first.
 * @property {Partition[]} partitions
 */

/**
 * @typedef {object} Partition
 * @property {number} partition
 * @property {string} node
 * @property {string} state
 * @property {string | null} error
 * @property {number} idle_ms
 * @property {string | null} reader The address of its latest reader.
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

/**
 * @param {string} wanted Text that each must have; all have the empty text.
 * @returns {Promise<QuerySummary[]>}
 */
export async function getQueries(wanted) {
  const search = wanted ? `?${new URLSearchParams({ q: wanted })}` : "";
  return (await get(`queries${search}`)).queries;
}

/** @returns {Promise<{workers: Worker[], gone: GoneWorker[]}>} */
export const getWorkers = () => get("workers");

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
