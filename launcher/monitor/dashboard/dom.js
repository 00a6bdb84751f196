// Views describe elements with `h`, and `render` changes only what differs. That keeps focus, selection and scrolling,
// and costs little. No markup is ever parsed, so whatever a model or a process wrote stays text.

const SVG = "http://www.w3.org/2000/svg";

export const find = (selector) => document.querySelector(selector);

// `h("p.note", {title: "…"}, "text")`. The attributes may be left out. Children that are null or false are skipped.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return new View(tag, { ...attributes, class: [...classes, attributes.class ?? ""].join(" ").trim() }, children);
}

class View {
  constructor(tag, attributes, children) {
    Object.assign(this, { tag, attributes, children });
  }
}

export function render(parent, ...children) {
  const views = children.flat(Infinity).filter((view) => view != null && view !== false);
  views.forEach((view, index) => {
    const old = parent.childNodes[index];
    const node = view instanceof View ? element(parent, old, view) : text(old, String(view));
    if (!old) parent.append(node);
    else if (node !== old) old.replaceWith(node);
  });
  while (parent.childNodes.length > views.length) parent.lastChild.remove();
}

function text(old, content) {
  if (!(old instanceof Text)) return new Text(content);
  if (old.data !== content) old.data = content;
  return old;
}

function element(parent, old, { tag, attributes, children }) {
  const namespace = tag === "svg" ? SVG : parent.namespaceURI;
  const node = old?.localName === tag ? old : document.createElementNS(namespace, tag);
  for (const name of node.getAttributeNames()) if (attributes[name] == null) node.removeAttribute(name);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  render(node, children);
  return node;
}
