// Colours SQL for reading. The pieces always add up to the text that was given.

/** @import {Child} from "./dom.js" */
import { h } from "./dom.js";

const KEYWORDS = `all analyze and as asc between broadcast by case cast create cross date desc
  distinct drop else end except exchange exists explain from full group hash having in inner insert
  intersect interval into is join left like limit not null offset on or order outer over partition
  right select set shared show table then to union using values view when where with`;

const TOKEN = new RegExp(
  [
    /(?<comment>--.*|\/\*[^]*?\*\/)/.source,
    /(?<literal>'[^']*'|\b\d+(?:\.\d+)?\b)/.source,
    /(?<name>"[^"]*")/.source,
    `(?<keyword>\\b(?:${KEYWORDS.split(/\s+/).join("|")})\\b)`,
  ].join("|"),
  "gi",
);

/** Generated statements can run to megabytes, and are not worth an element per word. */
const LONGEST_COLOURED = 20_000;

/**
 * @param {string} sql
 * @returns {Child}
 */
export function highlight(sql) {
  if (sql.length > LONGEST_COLOURED) return sql;
  const pieces = [];
  let end = 0;
  for (const match of sql.matchAll(TOKEN)) {
    const kind = Object.keys(match.groups ?? {}).find((name) => match.groups?.[name]);
    pieces.push(sql.slice(end, match.index), h("span", { class: `sql-${kind}` }, match[0]));
    end = match.index + match[0].length;
  }
  return [pieces, sql.slice(end)];
}
