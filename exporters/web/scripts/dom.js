// Views describe the page with `h`, and `patch` changes only what differs, so scroll, focus and selection survive
// an update. A string only ever becomes a text node or an attribute's value: nothing here parses markup.

export const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
// Set as properties: the first three ignore their attributes once the reader changes them, and a picture is an object.
const PROPERTIES = ["value", "checked", "selected", "picture"];
const descriptions = new WeakMap();

/**
 * `h("a.row.open", {href}, ...children)`. Children that are null, undefined, booleans or "" are left out.
 * Besides attributes and `on…` handlers, props take `class`, a `key` that identifies a node among its siblings,
 * `holdsSelection`, which freezes the node's content while some of it is selected, and `onshow`, which is called
 * with the node when it first appears.
 */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, holdsSelection, onshow, ...attributes } = props ?? {};
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return { tag, id: `${selector} ${key ?? ""}`, holdsSelection, onshow, attributes, children: described(children) };
}

function described(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== "" && typeof child !== "boolean")
    .map((child) => (typeof child === "object" ? child : { id: "text", text: String(child) }));
}

export function patch(parent, ...children) {
  const selection = getSelection();
  const selected = selection.isCollapsed ? null : selection.anchorNode;
  patchChildren(parent, described(children), { selected, focused: document.activeElement });
}

function patchChildren(parent, children, inUse) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    const id = descriptions.get(node)?.id;
    if (!spare.has(id)) spare.set(id, []);
    spare.get(id).push(node);
  }
  const nodes = children.map((child) => spare.get(child.id)?.shift() ?? createNode(child, parent));
  for (const node of [...spare.values()].flat()) node.remove();

  let next = parent.firstChild;
  nodes.forEach((node, place) => {
    // Moving a node drops its focus and selection, so its siblings move around it instead.
    if (node === next || node.contains(inUse.selected) || node.contains(inUse.focused)) next = node.nextSibling;
    else parent.insertBefore(node, next);
    patchNode(node, children[place], inUse);
  });
}

function createNode({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  const isSvg = tag === "svg" || parent.namespaceURI === SVG_NAMESPACE;
  return isSvg ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
}

function patchNode(node, wanted, inUse) {
  if (descriptions.get(node) === wanted) return; // a view that was remembered has not changed
  if (wanted.holdsSelection && node.contains(inUse.selected)) return;
  const [isNew, before] = [!descriptions.has(node), descriptions.get(node)?.attributes ?? {}];
  descriptions.set(node, wanted);
  if (!wanted.tag) return patchText(node, wanted.text);
  // Compared with the last description and not with the DOM, so what the reader opened or typed is left alone.
  for (const name of Object.keys({ ...before, ...wanted.attributes })) {
    const value = wanted.attributes[name];
    if (value === before[name]) continue;
    if (name.startsWith("on") || PROPERTIES.includes(name)) node[name] = value;
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  if (!wanted.tag.includes("-")) patchChildren(node, wanted.children, inUse); // a custom element fills itself
  if (isNew) wanted.onshow?.(node);
}

/** Replaces only the part that differs, so a selection outlives a count that ticks inside it. */
function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  const shared = Math.min(old.length, text.length);
  let head = 0;
  let tail = 0;
  while (head < shared && old[head] === text[head]) head++;
  while (head + tail < shared && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}
