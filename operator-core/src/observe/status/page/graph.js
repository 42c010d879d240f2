// Draws three columns: the kinds that are read, the controllers, and the kinds that are written.

const [WIDTH, BOX, HEIGHT, ROW] = [1040, 190, 28, 44];
const COLUMNS = [14, (WIDTH - BOX) / 2, WIDTH - BOX - 14];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const shortened = (text, most) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const titleOf = (used) => (used.kind === "*" ? "kinds chosen at run time" : used.kind);

// Returns one edge per kind and controller, labelled with everything that the controller does to that kind.
function edgesOf(controllers, side, labelsOf) {
  return controllers.flatMap((controller, position) =>
    [...new Set(controller[side].map((used) => used.resource))].map((resource) => {
      const uses = controller[side].filter((used) => used.resource === resource);
      const labels = new Set(uses.flatMap((used) => labelsOf(used, controller)));
      return { resource, title: titleOf(uses[0]), controller: position, label: [...labels].join(", ") };
    }),
  );
}

export function graph(controllers) {
  const reads = edgesOf(controllers, "reads", (used, { hooks }) => hooks.filter(({ kind }) => kind === used.kind).map(({ hook }) => hook));
  const writes = edgesOf(controllers, "writes", ({ subresource, verbs }) => (subresource ? [subresource] : verbs));
  const [read, written] = [reads, writes].map((edges) => new Map(edges.map(({ resource, title }) => [resource, title])));
  const rows = Math.max(read.size, written.size, controllers.length);
  const middleOf = (row, count) => ((row + 0.5) * rows * ROW) / count;

  const box = (column, y, title, tip, className) =>
    shape(
      "g",
      { class: className },
      shape("title", {}, tip),
      shape("rect", { x: COLUMNS[column], y: y - HEIGHT / 2, width: BOX, height: HEIGHT, rx: column === 1 ? 5 : HEIGHT / 2 }),
      shape("text", { x: COLUMNS[column] + BOX / 2, y }, shortened(title, 25)),
    );
  const curve = (column, from, to, className, tip) => {
    const [left, right] = [COLUMNS[column] + BOX, COLUMNS[column + 1] - 2];
    const bend = column === 0 ? right - 60 : left + 60;
    const path = `M${left} ${from} C${bend} ${from} ${bend} ${to} ${right} ${to}`;
    return shape("path", { class: `edge ${className}`, d: path }, shape("title", {}, tip));
  };

  const [curves, boxes] = [[], []];
  for (const [kinds, edges, column] of [[read, reads, 0], [written, writes, 2]]) {
    [...kinds].forEach(([resource, title], row) => {
      const [y, own] = [middleOf(row, kinds.size), edges.filter((edge) => edge.resource === resource)];
      for (const { controller, label } of own) {
        const other = middleOf(controller, controllers.length);
        curves.push(column === 0 ? curve(0, y, other, label ? "hook" : "read", label || "reads") : curve(1, other, y, "write", label));
      }
      const labels = [...new Set(own.flatMap(({ label }) => (label ? label.split(", ") : [])))].join(", ");
      const [x, side] = column === 0 ? [COLUMNS[0] + BOX + 8, "from"] : [COLUMNS[2] - 14, "to"];
      boxes.push(box(column, y, title, resource, "kind"), shape("text", { class: `label ${side}`, x, y: y - 11 }, shortened(labels, 32)));
    });
  }
  controllers.forEach(({ name }, row) => boxes.push(box(1, middleOf(row, controllers.length), name, name, "controller")));
  const arrow = shape(
    "marker",
    { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 8, markerHeight: 8, markerUnits: "userSpaceOnUse", orient: "auto" },
    shape("path", { d: "M0 0 L8 4 L0 8 Z" }),
  );
  const about = { viewBox: `0 0 ${WIDTH} ${rows * ROW}`, role: "img", "aria-label": "Each controller, between the kinds that it reads and those that it writes" };
  return shape("svg", about, arrow, ...curves, ...boxes);
}
