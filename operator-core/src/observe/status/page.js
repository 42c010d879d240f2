// Every text from the operator goes in through `append`, which never reads it as markup.

import { graph } from "./graph.js";

const EVERY = 2000;
const TONES = {
  good: ["reconciling", "watching", "serving", "succeeded", "ready"],
  bad: ["failing", "failed", "unreachable", "unauthorized", "refused"],
  wait: ["starting", "elected", "syncing", "initializing", "stopping", "listing", "absent", "waiting for a kind", "running", "due", "connecting", "slow"],
};

const at = (selector) => document.querySelector(selector);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const faint = (...children) => element("span", "faint", children);
const note = (text) => element("p", "faint", text);
const pill = (word) => element("span", `pill ${Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? ""}`, word);
const count = (number) => number.toLocaleString("en");
const badCount = (number) => element("span", number ? "count" : "", count(number));
const errorOf = (text) => text && element("div", "error", text);

function duration(seconds) {
  const units = [[86400 * 2, 86400, "d"], [7200, 3600, "h"], [120, 60, "min"], [1, 1, "s"], [0.001, 0.001, "ms"]];
  const [, size, unit] = units.find(([least]) => seconds >= least) ?? [];
  return unit ? `${Math.round(seconds / size)} ${unit}` : "<1 ms";
}

// Shows `time` relative to `now`. Both come from the operator's clock, which may differ from the browser's.
function when(time, now) {
  const seconds = (Date.parse(time) - Date.parse(now)) / 1000;
  const node = element("time", "", Math.abs(seconds) < 1 ? "now" : seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`);
  node.title = node.dateTime = time;
  return node;
}

function linkTo({ title, ...key }) {
  const link = element("a", "", title);
  link.href = "#" + new URLSearchParams(Object.entries(key).filter(([, value]) => value !== null));
  return link;
}

// Each column is its heading, its class, and a function from a row to a cell.
function table(rows, columns) {
  const headings = columns.map(([heading, className]) => element("th", className, heading));
  const lines = rows.map((row) => element("tr", "", columns.map(([, className, cell]) => element("td", className, cell(row)))));
  return element("table", "", element("thead", "", element("tr", "", headings)), element("tbody", "", lines));
}

// Replaces an element's children, unless the user has selected text in it. A focused link keeps the focus.
function fill(selector, ...children) {
  const [node, selection, focused] = [at(selector), getSelection(), document.activeElement];
  const fresh = element("div", "", children);
  if ((!selection.isCollapsed && selection.containsNode(node, true)) || fresh.innerHTML === node.innerHTML) return;
  const hadFocus = node.contains(focused);
  node.replaceChildren(...fresh.childNodes);
  if (hadFocus) [...node.querySelectorAll("a")].find((link) => link.href === focused.href)?.focus({ preventScroll: true });
}

function nextRun({ state, nextRun, failures }, now) {
  if (nextRun) return when(nextRun, now);
  return ["at rest", "absent"].includes(state) ? (failures ? "on a change" : "when woken") : state;
}

function steps({ lines, more }, className = "", ending = "") {
  const items = lines.map((line) => element("li", className, line + ending));
  return element("ul", "", more > 0 && element("li", "faint", `${count(more)} more, and`), items);
}

const endingOf = (run) => (run.result === "waiting" ? faint(run.error) : errorOf(run.error));
const resultOf = (run) => [pill(run.result), run.attempt > 1 && faint(` try ${run.attempt}`)];

function showSummary({ operator, phase, phaseSince, lock, terms, now }) {
  document.title = `${operator.name}: ${phase}`;
  fill("#name", operator.name);
  const leader = (lock) =>
    lock.holder === lock.identity
      ? element("span", "", "This replica leads, as ", element("code", "", lock.identity))
      : element("span", "", lock.holder ? ["The leader is ", element("code", "", lock.holder)] : "No leader is known");
  fill(
    "#summary",
    pill(phase),
    phaseSince && element("span", "", "for ", duration(Math.max(1, (Date.parse(now) - Date.parse(phaseSince)) / 1000))),
    lock ? leader(lock) : !operator.lock && element("span", "", "No election"),
    terms > 0 && element("span", "", `Term ${terms}`),
  );
}

function showFailing({ failing, queues, now }) {
  const unlisted = queues.reduce((sum, queue) => sum + queue.failing, 0) - failing.length;
  at("#failing").hidden = failing.length === 0;
  fill(
    "#failing > div",
    table(failing, [
      ["Key", "text", ({ key }) => linkTo(key)],
      ["Controller", "", ({ key }) => key.controller],
      ["Last error", "text", ({ error }) => errorOf(error)],
      ["Failures", "number", ({ failures }) => count(failures)],
      ["Next retry", "", (key) => nextRun(key, now)],
    ]),
    unlisted > 0 && note(`And ${count(unlisted)} more.`),
  );
}

function showQueues({ queues, phase }) {
  const columns = [
    ["Controller", "", ({ controller }) => controller],
    ["Keys", "", ({ kind, isGroups }) => [kind, isGroups && faint(" groups")]],
    ["State", "", ({ state }) => pill(state)],
    ["Running", "number", ({ running, concurrency }) => [count(running), faint(` of ${concurrency}`)]],
    ["Due", "number", ({ due }) => count(due)],
    ["Later", "number", ({ waiting }) => count(waiting)],
    ["Failing", "number", ({ failing }) => badCount(failing)],
  ];
  fill("#queues > div", queues.length ? table(queues, columns) : note(phase === "standby" ? "A standby has no queues. Look at the leader." : "None yet."));
}

function showCaches({ caches, moreCaches }) {
  const columns = [
    ["Watch", "text", ({ name }) => name.split(/(?=\.)/).map((part) => [element("wbr"), part])],
    ["State", "", ({ state }) => pill(state)],
    ["Objects", "number", ({ objects }) => count(objects)],
    ["Undecodable", "number", ({ undecodable }) => badCount(undecodable)],
    ["Last heard", "number", ({ state, silenceSeconds }) => state !== "absent" && (silenceSeconds < 1 ? "now" : `${duration(silenceSeconds)} ago`)],
  ];
  fill("#caches > div", caches.length ? table(caches, columns) : note("None is running."), moreCaches > 0 && note(`And ${count(moreCaches)} more.`));
}

function showMembers({ members, moreMembers }) {
  const columns = [
    ["Cluster", "text", ({ name }) => name],
    ["State", "", ({ state }) => pill(state)],
    ["Objects", "number", ({ objects }) => count(objects)],
    ["Reason", "text", ({ reason }) => reason ?? ""],
  ];
  at("#members").hidden = members.length === 0;
  fill("#members > div", table(members, columns), moreMembers > 0 && note(`And ${count(moreMembers)} more.`));
}

function showRecent({ running, recent, now }) {
  const runs = [...running, ...recent];
  const writes = ({ wrote: { lines, more } }) => steps({ lines: lines.slice(-3), more: more + Math.max(0, lines.length - 3) });
  const columns = [
    ["Began", "", ({ began }) => when(began, now)],
    ["Key", "text", ({ key }) => linkTo(key)],
    ["Controller", "", ({ key }) => key.controller],
    ["Woken by", "text", ({ cause }) => cause],
    ["Result", "", resultOf],
    ["Wrote", "text", (run) => [writes(run), endingOf(run)]],
    ["Took", "number", ({ seconds }) => duration(seconds)],
  ];
  fill("#recent > div", runs.length ? table(runs, columns) : note("Nothing yet."));
}

async function ask(path) {
  const reply = await fetch(path, { signal: AbortSignal.timeout(10000) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

async function showKey() {
  const chosen = location.hash.slice(1);
  if (!chosen) return fill("#key > div", note("Choose a key to see its runs: what woke each, what it read and what it wrote."));
  const story = await ask(`runs.json?${chosen}`).catch((error) => ({ problem: error.message }));
  if (chosen !== location.hash.slice(1)) return;
  if (story.problem) return fill("#key > div", note(`Cannot show this key: ${story.problem}`));
  const [{ runs, now, wokenBy = [] }, key] = [story, new URLSearchParams(chosen)];
  const columns = [
    ["Run", "number", ({ id }) => id],
    ["Began", "", ({ began }) => when(began, now)],
    ["Woken by", "text", ({ cause }) => cause],
    ["Read", "text", ({ read }) => steps(read)],
    ["Wrote", "text", (run) => [steps(run.wrote), steps(run.skipped, "faint", " (unchanged)"), steps(run.other, "faint"), endingOf(run)]],
    ["Result", "", resultOf],
    ["Took", "number", ({ seconds }) => duration(seconds)],
  ];
  fill(
    "#key > div",
    element(
      "p",
      "about",
      element("strong", "", story.title ?? runs[0]?.key.title ?? key.get("name")),
      faint(`in ${key.get("controller")}`),
      story.state && [pill(story.error ? "failing" : story.state), faint("Next run: ", nextRun(story, now))],
    ),
    story.note && element("p", "", errorOf(story.note)),
    wokenBy.length > 0 && element("p", "", faint("Also woken by a change to "), element("code", "", wokenBy.slice(0, 20).join(", ")), wokenBy.length > 20 && faint(` and ${wokenBy.length - 20} more`)),
    runs.length ? table(runs, columns) : [story.error && element("p", "", errorOf(story.error)), note("No run of this key is remembered.")],
  );
}

async function showFound() {
  const text = at("#search").value;
  const found = text && (await ask(`keys.json?${new URLSearchParams({ search: text })}`).catch(() => null));
  if (text !== at("#search").value) return;
  const links = (found?.keys ?? []).map((key) => linkTo({ ...key, title: `${key.title} · ${key.controller}` }));
  fill("#found", found && (links.length ? [links, found.hasMore && faint("and more")] : faint("No key matches.")));
}

async function refresh() {
  try {
    const status = await ask("status.json");
    [showSummary, showFailing, showQueues, showCaches, showMembers, showRecent].forEach((show) => show(status));
    at("#problems").hidden = status.problems.length === 0;
    fill("#problems", status.problems.map((problem) => element("li", "", problem)));
    fill("#graph > div", graph(status.operator.controllers));
    at("#offline").hidden = true;
    await showKey();
  } catch (error) {
    at("#offline").hidden = false;
    fill("#offline", `The operator does not answer, so this is out of date. ${error.message}`);
  }
}

at("#search").addEventListener("input", showFound);
addEventListener("hashchange", () => showKey().then(() => at("#key").scrollIntoView({ block: "nearest" })));
for (let isFirst = true; ; isFirst = false) {
  if (isFirst || !document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, EVERY));
}
