// Builds elements, and updates the page to match them. Every text goes in through `append`, which never reads markup.

// `attributes` can be a class name. Children that are null, undefined or false are left out.
export function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// Pairs each node with what identifies it among its siblings: its tag, its key or link, and how many alike precede it.
function identified(nodes) {
  const counts = new Map();
  return [...nodes].map((node) => {
    const likeness = `${node.nodeName} ${node.dataset?.key ?? node.getAttribute?.("href") ?? node.className?.baseVal ?? node.className ?? ""}`;
    counts.set(likeness, (counts.get(likeness) ?? 0) + 1);
    return [`${counts.get(likeness)} ${likeness}`, node];
  });
}

function patch(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, fresh);
}

function patchChildren(parent, fresh) {
  const [present, wanted] = [parent, fresh].map((node) => new Map(identified(node.childNodes)));
  for (const [identity, node] of present) {
    if (!wanted.has(identity)) node.remove();
  }
  let next = parent.firstChild;
  for (const [identity, model] of wanted) {
    const node = present.get(identity) ?? model;
    if (node !== model) patch(node, model);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Gives `parent` these children, and touches only the nodes that differ. So the selection, the focus, the scroll
// position and a click in progress all survive.
export function update(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, element("div", "", children));
  // A node loses the focus when it moves.
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}
