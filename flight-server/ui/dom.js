// Describes a page as plain values and brings the document into line with them. Only what differs
// is touched, so selection, focus and scroll position survive a refresh. Strings only ever become
// text nodes and attribute values: nothing here parses markup.

/**
 * Attributes by name, and three special kinds: `key` identifies an element among its siblings,
 * `--name` sets a CSS variable, and `onname` sets an event handler.
 * @typedef {Record<string, string | number | boolean | null | undefined | Handler>} Props
 * @typedef {(event: Event) => void} Handler
 * @typedef {{tag: string, props: Props, children: (View | string)[]}} View
 * @typedef {View | string | number | false | null | undefined | Child[]} Child
 */

const SVG_TAGS = new Set(["svg", "path"]);

/** What each element was last drawn from. @type {WeakMap<Node, View>} */
const drawn = new WeakMap();

/**
 * @param {string} tag
 * @param {Props} props
 * @param {Child[]} children
 * @returns {View}
 */
export function h(tag, props = {}, ...children) {
  return { tag, props, children: flatten(children) };
}

/**
 * Makes `content` the children of `parent`.
 * @param {Element} parent
 * @param {Child} content
 */
export function render(parent, content) {
  patchChildren(parent, flatten(content));
}

/**
 * @param {Child} child
 * @returns {(View | string)[]}
 */
function flatten(child) {
  if (Array.isArray(child)) return child.flatMap(flatten);
  if (child === false || child === null || child === undefined) return [];
  return [typeof child === "number" ? String(child) : child];
}

/** A node is reused only for a view of the same kind. @param {View | string | undefined} view */
function kindOf(view) {
  return typeof view === "object" ? `${view.tag} ${view.props.key ?? view.props.class}` : "text";
}

/**
 * @param {Element} parent
 * @param {(View | string)[]} views
 */
function patchChildren(parent, views) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) {
    const kind = node instanceof Text || drawn.has(node) ? kindOf(drawn.get(node)) : "foreign";
    const alike = spare.get(kind);
    if (alike) alike.push(node);
    else spare.set(kind, [node]);
  }
  const nodes = views.map((view) => patch(spare.get(kindOf(view))?.shift(), view));
  // Removing first leaves the survivors in place: moving a node would drop its selection.
  for (const alike of spare.values()) alike.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {ChildNode | undefined} node
 * @param {View | string} view
 * @returns {ChildNode}
 */
function patch(node, view) {
  if (typeof view === "string") {
    if (node && node.nodeValue !== view) node.nodeValue = view;
    return node ?? new Text(view);
  }
  const element = /** @type {HTMLElement | SVGElement} */ (node ?? create(view.tag));
  const before = drawn.get(element)?.props ?? {};
  for (const name of Object.keys({ ...before, ...view.props })) {
    if (name !== "key" && before[name] !== view.props[name]) set(element, name, view.props[name]);
  }
  drawn.set(element, view);
  patchChildren(element, view.children);
  return element;
}

/** @param {string} tag */
function create(tag) {
  return SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
}

/**
 * @param {HTMLElement | SVGElement} element
 * @param {string} name
 * @param {Props[string]} value
 */
function set(element, name, value) {
  const absent = value === false || value === null || value === undefined;
  if (name.startsWith("on")) Reflect.set(element, name, absent ? null : value);
  // The content security policy forbids a style attribute, but allows this.
  else if (name.startsWith("--")) element.style.setProperty(name, absent ? "" : String(value));
  else if (absent) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : String(value));
}
