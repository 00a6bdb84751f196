// Views describe elements with `h`, and `render` changes only what differs. That keeps focus, selection and scrolling,
// and costs little. No markup is ever parsed, so whatever a model or a process wrote stays text.

const SVG = "http://www.w3.org/2000/svg";
const keys = new WeakMap(); // by element

export const find = (selector) => document.querySelector(selector);

// `h("p.note", {title: "…"}, "text")`. The attributes may be left out. Children that are null or false are skipped.
// An item of a changing list takes a `key`, which keeps it in its element while others come and go around it.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { key, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  return new View(tag, key, { ...attributes, class: [...classes, attributes.class ?? ""].join(" ").trim() }, children);
}

class View {
  constructor(tag, key, attributes, children) {
    Object.assign(this, { tag, key, attributes, children });
  }
}

export function render(parent, ...children) {
  const views = children.flat(Infinity).filter((view) => view != null && view !== false);
  const wanted = new Set(views.map((view) => view.key));
  const keyed = new Map();
  for (const node of [...parent.childNodes].filter((each) => keys.has(each))) {
    if (wanted.has(keys.get(node))) keyed.set(keys.get(node), node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const view of views) {
    const old = view.key != null ? keyed.get(view.key) : keys.has(next) ? null : next;
    const node = view instanceof View ? element(parent, old, view) : text(old, String(view));
    if (node === next) next = next.nextSibling;
    else if (old && old === next) {
      next = next.nextSibling;
      old.replaceWith(node);
    } else parent.insertBefore(node, next);
  }
  while (parent.childNodes.length > views.length) parent.lastChild.remove();
}

function text(old, content) {
  if (!(old instanceof Text)) return new Text(content);
  if (!content.startsWith(old.data)) old.data = content;
  else if (content.length > old.length) old.appendData(content.slice(old.length)); // which keeps a selection
  return old;
}

function element(parent, old, { tag, key, attributes, children }) {
  const namespace = tag === "svg" ? SVG : parent.namespaceURI;
  const node = old?.localName === tag ? old : document.createElementNS(namespace, tag);
  if (key != null) keys.set(node, key);
  for (const name of node.getAttributeNames()) if (attributes[name] == null) node.removeAttribute(name);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  render(node, children);
  return node;
}
