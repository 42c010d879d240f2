// The pieces that several views share.

import { element } from "./dom.js";

const TONES = {
  good: "reconciling watching serving succeeded ready fine",
  bad: "failing failed unreachable unauthorized refused undecodable contested",
  wait: "starting elected syncing initializing stopping listing waiting unready not running due connecting slow degraded paused deleting",
};

// What the view that is being built refers to: the operator's time, the namespaced kinds, the member cluster, and
// the leader if this replica is a standby.
export const context = { now: "", namespacedKinds: [], clusterScoped: [], cluster: null, otherLeader: null };

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(word.split(" ")[0])) ?? "";
export const pill = (word, text = word) => element("span", `pill ${toneOf(word)}`, text);
export const faint = (...children) => element("span", "faint", children);
export const note = (...children) => element("p", "faint", children);
export const count = (number) => number.toLocaleString("en");
export const section = (id, title, ...children) => element("section", { id, "data-key": id }, element("h2", "", title), children);
export const rows = (items) => element("ul", "rows", items);
export const row = (key, ...children) => element("li", { "data-key": key }, children);
export const line = (...children) => element("div", "line", children);

export function duration(seconds) {
  const units = [[86400 * 2, 86400, "d"], [7200, 3600, "h"], [120, 60, "min"], [1, 1, "s"], [0.001, 0.001, "ms"]];
  const [, size, unit] = units.find(([least]) => seconds >= least) ?? [];
  return unit ? `${Math.round(seconds / size)} ${unit}` : "<1 ms";
}

// Shows `time` relative to the operator's clock, which may differ from the browser's.
export function when(time) {
  const seconds = (Date.parse(time) - Date.parse(context.now)) / 1000;
  const text = Math.abs(seconds) < 1 ? (seconds > 0 ? "now" : "just now") : seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
  return element("time", { datetime: time, title: time }, text);
}

export const addressOf = (parameters) => "#" + new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
export const link = (parameters, ...children) => element("a", { href: addressOf(parameters) }, children);

export const objectLink = ({ kind, group, namespace, name, cluster, title }, text = title) => link({ kind, group, namespace, name, cluster }, text);

// The log writes a group as `Route * by NAME`, or as `Route *` if all the objects are in one.
export const labelOf = (title) => title.replace(/^(\S+) \* by /, "$1 group ").replace(/^(\S+) \*(?= in |$)/, "$1 group all");
export const keyLink = ({ title, ...key }) => link(key, labelOf(title));

// Makes a link of each `Kind namespace/name` in `text`, and of each cluster-scoped object that the view knows.
export function linked(text, except) {
  const parts = [];
  let done = 0;
  for (const found of text.matchAll(/\b([A-Z]\w*) (?:([a-z0-9-]+)\/)?([a-z0-9](?:[a-z0-9.:-]*[a-z0-9])?)(?: in the cluster ([a-z0-9.-]*[a-z0-9]))?/g)) {
    const [title, kind, namespace, name, cluster = context.cluster] = found;
    const known = context.clusterScoped.find((object) => object.title === title);
    const object = namespace && context.namespacedKinds.includes(kind) ? { kind, namespace, name, cluster, title } : known;
    if (!object || title === except) continue;
    parts.push(text.slice(done, found.index), objectLink(object));
    done = found.index + title.length;
  }
  return [...parts, text.slice(done)];
}

export const message = (text, state = "") => text && element("div", `message ${toneOf(state)}`, linked(text));

export function nextRun({ state, nextRun, failures }) {
  if (nextRun) return [failures ? "next try " : "next run ", when(nextRun)];
  return state === "at rest" || state === "absent" ? "runs again on a change" : state;
}

// An object with its readiness.
export const summaryRow = ({ object, state, reason }, label) =>
  row(object.title, line(label && faint(label), objectLink(object), state && pill(state)), message(reason));

// Each column is its heading, its class, and a function from an item to a cell. On a phone, each row becomes a card.
export function table(items, keyOf, columns) {
  const headings = columns.map(([heading, className]) => element("th", className, heading));
  const cells = (item) => columns.map(([heading, className, cell]) => element("td", { class: className, "data-label": heading }, cell(item)));
  const lines = items.map((item) => element("tr", { "data-key": keyOf(item) }, cells(item)));
  return element("table", "", element("thead", "", element("tr", "", headings)), element("tbody", "", lines));
}

export function pager(parameters, { offset, total, pageSize }) {
  const to = (offset, text) => link({ ...parameters, offset: offset || null }, text);
  const last = Math.floor((total - 1) / pageSize) * pageSize;
  return (
    (total > pageSize || offset > 0) &&
    element(
      "nav",
      { class: "line", "aria-label": "Pages" },
      offset > 0 && [to(0, "First"), offset > pageSize && to(offset - pageSize, "Previous")],
      offset < total && faint(`${count(offset + 1)} to ${count(Math.min(offset + pageSize, total))} of ${count(total)}`),
      offset < last && [offset + pageSize < last && to(offset + pageSize, "Next"), to(last, "Last")],
    )
  );
}

// Links the one object that a line is about, wherever the line names it.
function naming(text, object) {
  const name = object && `${object.kind} ${object.namespace ? `${object.namespace}/` : ""}${object.name}`;
  const at = object ? text.indexOf(name) : -1;
  return at < 0 ? linked(text) : [text.slice(0, at), objectLink(object, name), text.slice(at + name.length)];
}

// Writes of the same fields to several objects of a kind share one line.
function merged({ lines, details }) {
  const groups = new Map();
  lines.forEach((text, at) => {
    const { object, fields } = details[at];
    const likeness = object && fields.length > 0 && text.endsWith(object.name) ? `${text.split(object.kind)[0]}${object.kind} ${fields}` : at;
    if (groups.has(likeness)) groups.get(likeness).others.push(object);
    else groups.set(likeness, { text, ...details[at], others: [] });
  });
  return [...groups.values()];
}

function steps(listed, isBrief) {
  const outcome = ({ object, found }) => (found === 0 ? element("strong", "missing", object ? "not found" : "none found") : !object && found && faint(`${count(found)} found`));
  const shown = merged(listed).slice(0, isBrief ? 3 : Infinity);
  const items = shown.map((step) => {
    const others = isBrief ? [] : step.others.map((object) => [", ", objectLink(object, object.name)]);
    return element("li", "", naming(step.text, step.object), others, " ", outcome(step), !isBrief && step.fields.length > 0 && element("div", "fields", step.fields.join(", ")));
  });
  const unlisted = listed.more + (isBrief ? listed.lines.length - items.length : 0);
  return items.length > 0 && element("ul", "", items, unlisted > 0 && element("li", "faint", `and ${count(unlisted)} more`));
}

// The run of a large group leaves most of its members as they were.
const MAX_UNCHANGED = 8;

// A brief run names its key, and has only its first writes. It stands for the key's last run, whichever that is.
export function runRow(run, { isBrief = false, showsKey = isBrief } = {}) {
  const facts = [
    ["Woken by", run.cause && naming(run.cause, run.causeObject)],
    ["Read", !isBrief && steps(run.read)],
    ["Wrote", steps(run.wrote, isBrief)],
    ["Left as it was", !isBrief && steps(run.skipped, run.skipped.lines.length > MAX_UNCHANGED)],
    ["Also", !isBrief && steps(run.other)],
  ].filter(([, content]) => content);
  return row(
    isBrief ? addressOf(run.key) + (run.result === "running") : run.id,
    line(
      pill(run.result),
      showsKey && keyLink(run.key),
      faint(when(run.began), ` · took ${duration(run.seconds)}`, run.attempt > 1 && ` · try ${run.attempt}`, ` · ${run.key.controller}, run ${run.id}`),
    ),
    message(run.error, run.result),
    element("dl", "", facts.map(([name, content]) => element("div", { "data-key": name }, element("dt", "", name), element("dd", "", content)))),
  );
}
