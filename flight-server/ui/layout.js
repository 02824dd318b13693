// Places a query's fragments on a grid, each one row below its consumer. Rows keep their parents'
// order, so edges never cross. A tree that is deeper or wider than it may be is cut into pieces,
// each of which hangs from a label that names its consumer. fitting.js chooses the limits.

/** @import {Fragment} from "./api.js" */

/**
 * @typedef {object} Place
 * @property {number} id
 * @property {Place | null} consumer `null` in a piece's top row.
 * @property {number} row
 * @property {number} column May lie between two whole columns.
 */

/**
 * Where the rows of a piece's top row go. `fragment` is the consumer, if that is in another piece.
 * @typedef {{kind: "result" | "exchange" | "idle" | "subquery" | "kept" | "fragment", fragment?: number}} Sink
 * @typedef {{sink: Sink, places: Place[], rows: number, columns: number}} Piece
 * @typedef {{sink: Sink, ids: number[]}} Siblings
 */

/**
 * @typedef {object} Forest
 * @property {Siblings[]} roots
 * @property {(id: number) => number[]} sourcesOf
 * @property {(id: number) => number[]} widthsOf How many fragments each row has, from this one down.
 */

/**
 * @param {Fragment[]} fragments
 * @returns {Forest}
 */
export function forestOf(fragments) {
  // An exchange on the workers is read there. The fragment above it only waits for its end.
  const serving = fragments.find((fragment) => fragment.serves)?.id;
  const sources = new Map(
    fragments.map(({ id, sources }) => [id, sources.filter((source) => source !== serving)]),
  );
  /** @param {number} id */
  const sourcesOf = (id) => sources.get(id) ?? [];

  /** @type {Map<number, number[]>} */
  const widths = new Map();
  /**
   * @param {number} id
   * @returns {number[]}
   */
  function widthsOf(id) {
    const known = widths.get(id) ?? [1, ...sourcesOf(id).map(widthsOf).reduce(sideBySide, [])];
    widths.set(id, known);
    return known;
  }

  const keeping = fragments.filter(({ plan }) => plan.name === "KeepRows").map(({ id }) => id);
  /** @param {Fragment} root */
  function kindOf({ id, subquery, sources }) {
    if (id === serving) return "exchange";
    if (subquery) return sources.some((source) => keeping.includes(source)) ? "kept" : "subquery";
    return serving === undefined ? "result" : "idle";
  }
  const consumed = new Set([...sources.values()].flat());
  const tops = fragments.filter(({ id }) => !consumed.has(id));
  const kinds = /** @type {const} */ (["exchange", "result", "idle", "kept", "subquery"]);
  const roots = kinds.map((kind) => {
    const ids = tops.filter((top) => kindOf(top) === kind).map(({ id }) => id);
    return { sink: { kind }, ids };
  });
  return { roots: roots.filter(({ ids }) => ids.length > 0), sourcesOf, widthsOf };
}

/**
 * The widths of the rows of two trees that stand next to each other.
 * @param {number[]} left
 * @param {number[]} right
 */
function sideBySide(left, right) {
  const length = Math.max(left.length, right.length);
  return Array.from({ length }, (_, row) => (left[row] ?? 0) + (right[row] ?? 0));
}

/**
 * @param {Forest} forest
 * @param {number} mostRows
 * @param {number} mostColumns
 * @returns {Piece[]}
 */
export function cutUp({ roots, sourcesOf, widthsOf }, mostRows, mostColumns) {
  const pieces = [];
  const pending = [...roots];
  for (let next = pending.shift(); next; next = pending.shift()) {
    const { sink } = next;
    /** @type {Place[][]} */
    const rows = [];
    /** @type {Siblings[]} */
    const leftOver = [];
    /** @type {{consumer: Place | null, ids: number[]}[]} */
    let families = [{ consumer: null, ids: next.ids }];
    while (families.length > 0) {
      const rowsLeft = mostRows - rows.length;
      /** @type {Place[]} */
      const row = [];
      /** @type {number[]} */
      let taken = [];
      for (const { consumer, ids } of families) {
        const unplaced = [];
        for (const id of ids) {
          const wider = sideBySide(taken, widthsOf(id).slice(0, rowsLeft));
          const fits = row.length === 0 || wider.every((width) => width <= mostColumns);
          if (rowsLeft > 0 && fits) {
            row.push({ id, consumer, row: rows.length, column: 0 });
            taken = wider;
          } else {
            unplaced.push(id);
          }
        }
        /** @type {Sink} */
        const above = consumer ? { kind: "fragment", fragment: consumer.id } : sink;
        if (unplaced.length > 0) leftOver.push({ sink: above, ids: unplaced });
      }
      if (row.length > 0) rows.push(row);
      families = row.map((consumer) => ({ consumer, ids: sourcesOf(consumer.id) }));
    }
    const columns = Math.max(...rows.map((row) => row.length));
    for (const row of rows) spread(row, columns);
    pieces.push({ sink, places: rows.flat(), rows: rows.length, columns });
    pending.unshift(...leftOver);
  }
  return pieces;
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
