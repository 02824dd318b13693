// Places a query's fragments on a grid, each one row below its consumer. Rows keep their parents'
// order, so edges never cross, and the grid is only as wide as its fullest row: a long chain of
// joins stays two columns wide.

/** @import {Fragment} from "./api.js" */

/**
 * @typedef {object} Place
 * @property {Fragment} fragment
 * @property {Place | null} consumer `null` for the root and for a scalar subquery.
 * @property {number} row
 * @property {number} column May lie between two whole columns.
 */

/** @typedef {{places: Place[], rows: number, columns: number}} Layout */

/**
 * @param {Fragment[]} fragments
 * @returns {Layout}
 */
export function layOut(fragments) {
  const byId = new Map(fragments.map((fragment) => [fragment.id, fragment]));
  const consumed = new Set(fragments.flatMap((fragment) => fragment.sources));
  /** @type {Place[][]} */
  const rows = [];
  /** @type {Place[]} */
  let row = fragments
    .filter((fragment) => !consumed.has(fragment.id))
    .map((fragment) => ({ fragment, consumer: null, row: 0, column: 0 }));
  while (row.length > 0) {
    rows.push(row);
    row = row.flatMap((consumer) =>
      consumer.fragment.sources.flatMap((id) => {
        const fragment = byId.get(id);
        return fragment ? [{ fragment, consumer, row: rows.length, column: 0 }] : [];
      }),
    );
  }
  const columns = Math.max(1, ...rows.map((places) => places.length));
  for (const places of rows) spread(places, columns);
  return { places: rows.flat(), rows: rows.length, columns };
}

/**
 * Puts each place as near below its consumer as its neighbours and the grid's edges allow.
 * @param {Place[]} places
 * @param {number} columns
 */
function spread(places, columns) {
  // Places that would overlap merge into a run, centred on the mean of what its members want.
  /** @type {{members: Place[], wanted: number}[]} */
  const runs = [];
  /** @param {{members: Place[], wanted: number}} run */
  const start = ({ members, wanted }) => {
    const centred = wanted / members.length - (members.length - 1) / 2;
    return Math.max(0, Math.min(columns - members.length, centred));
  };
  for (const place of places) {
    let run = { members: [place], wanted: place.consumer?.column ?? (columns - 1) / 2 };
    let left = runs.at(-1);
    while (left && start(left) + left.members.length > start(run)) {
      run = { members: [...left.members, ...run.members], wanted: left.wanted + run.wanted };
      runs.pop();
      left = runs.at(-1);
    }
    runs.push(run);
  }
  for (const run of runs) run.members.forEach((place, i) => (place.column = start(run) + i));
}
