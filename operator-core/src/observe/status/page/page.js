// Keeps the page current. The part of the address after `#` says which view is shown, so every view can be shared.

import { keyView, listView, objectView, problemView, searchView } from "./details.js";
import { element, update } from "./dom.js";
import { overview } from "./overview.js";
import { addressOf, context, count, duration, labelOf, link, pill } from "./parts.js";

const [PAUSE, PAUSE_WHILE_HIDDEN, PAUSE_IN_TYPING] = [1000, 10000, 150];
// A request that takes this long marks the data as old. The page gives up on it at the second time.
const [OVERDUE, TIMEOUT] = [2500, 20000];

const [main, search] = ["main", "#search"].map((selector) => document.querySelector(selector));
const parametersNow = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// The last status, when it came, and the address and title of the view that is shown.
const shown = { status: null, at: 0, address: null, title: "", isStale: false };
let [requests, typing] = [0, 0];

async function ask(path, parameters = {}) {
  const reply = await fetch(`${path}?${new URLSearchParams(parameters)}`, { signal: AbortSignal.timeout(TIMEOUT) });
  if (reply.status === 400) return null;
  if (!reply.ok) throw new Error(reply.statusText);
  return reply.json();
}

// Returns the view's title, its data, and a function that builds it.
async function load(parameters) {
  const viewOf = async (path, build, titleOf) => {
    const data = await ask(path, parameters);
    const problem = () => problemView("It is cut off or mistyped, or it is for another operator.");
    return data ? [titleOf(data), data, () => build(data, parameters)] : ["Wrong link", {}, problem];
  };
  if ("kind" in parameters) return viewOf("object.json", objectView, ({ object }) => object.title);
  if ("state" in parameters) return viewOf("attention.json", listView, () => parameters.state);
  if (parameters.search?.trim()) return viewOf("keys.json", searchView, () => parameters.search);
  if (Object.keys(parameters).every((name) => name === "search")) return ["", {}, overview];
  const [title, story, build] = await viewOf("runs.json", keyView, ({ title }) => labelOf(title ?? parameters.name));
  // The view of an object's own key is that of the object.
  return story.object ? load(Object.fromEntries(Object.entries(story.object).filter(([, value]) => value != null))) : [title, story, build];
}

// Every cluster-scoped object that `data` names, for links in its texts.
function clusterScopedIn(data) {
  if (!data || typeof data !== "object") return [];
  return data.kind && data.title && data.namespace === null ? [data] : Object.values(data).flatMap(clusterScopedIn);
}

function roleOf({ operator, lock, shards }) {
  const name = (identity) => element("code", "", identity);
  if (!lock) return !operator.lock && "No election";
  const share = shards && ` · holds ${count(shards.held.length)} of ${count(shards.count)} shards`;
  if (lock.holder === lock.identity) return ["This replica leads, as ", name(lock.identity), share];
  return [lock.holder ? ["The leader is ", name(lock.holder)] : "No leader is known", share];
}

function showHeader() {
  const { status, isStale, at, title } = shown;
  const age = duration(Math.max(1, (Date.now() - at) / 1000));
  document.body.classList.toggle("stale", isStale);
  update(document.querySelector("#offline"), isStale && "This replica does not answer. ");
  update(document.querySelector("#age"), isStale && (status ? `What you see is ${age} old.` : "Nothing has been loaded."));
  if (!status) return;
  const { operator, phase, attention, problems } = status;
  const troubles = attention.map(({ state, count: total }) => [state, `${count(total)} ${state}`]);
  const hasTrouble = problems.length > 0 || attention.length > 0;
  const state = isStale ? "no answer" : (troubles[0]?.[1] ?? (problems.length ? "problems" : phase));
  document.title = `${title && `${title} · `}${operator.name}: ${state}`;
  update(document.querySelector("#name"), operator.name);
  update(
    document.querySelector("#summary"),
    pill(hasTrouble && phase === "reconciling" ? "" : phase, isStale ? `was ${phase}` : phase),
    problems.length > 0 && link({}, pill("failing", problems.length > 1 ? `${problems.length} problems` : "1 problem")),
    troubles.map(([state, text]) => link({ state }, pill(state, text))),
    !isStale && element("span", "role", roleOf(status)),
  );
}

function markStale() {
  shown.isStale = true;
  showHeader();
}

// After a link, the new view starts at its top. After Back, it is where it was left, with the focus on the same link.
function arrive() {
  const { scroll = 0, left, index = 0 } = history.state ?? {};
  const links = [...main.querySelectorAll("a")].filter((node) => node.getAttribute("href") === left);
  if (left || document.activeElement !== search) (links[index] ?? links[0] ?? main.querySelector("#heading"))?.focus({ preventScroll: true });
  scrollTo(0, scroll);
}

// Returns whether it has drawn the view. It does not if the request fails, or if a newer one has begun.
async function refresh() {
  const [number, address, parameters] = [++requests, location.hash, parametersNow()];
  const overdue = setTimeout(() => number === requests && markStale(), OVERDUE);
  try {
    const [status, [title, data, build]] = await Promise.all([ask("status.json"), load(parameters)]);
    if (number !== requests) return;
    const isNew = address !== shown.address;
    Object.assign(shown, { status, at: Date.now(), address, title, isStale: false });
    const { now, namespacedKinds, lock, shards } = status;
    const otherLeader = !shards?.held.length && lock?.holder !== lock?.identity && lock.holder;
    Object.assign(context, { now, namespacedKinds, otherLeader, clusterScoped: clusterScopedIn(data), cluster: parameters.cluster });
    if (isNew) main.replaceChildren();
    update(main, build(status));
    showHeader();
    if (isNew) arrive();
    return true;
  } catch (error) {
    console.warn(error);
    if (number !== requests) return;
    // The old view must not pass for the one that was asked for.
    if (address !== shown.address) {
      main.replaceChildren();
      Object.assign(shown, { address: null, title: "" });
    }
    markStale();
  } finally {
    clearTimeout(overdue);
  }
}

function remember(left) {
  const alike = [...main.querySelectorAll("a")].filter((node) => node.getAttribute("href") === left?.getAttribute("href"));
  history.replaceState({ scroll: scrollY, left: left?.getAttribute("href"), index: Math.max(0, alike.indexOf(left)) }, "");
}

function followAddress() {
  search.value = parametersNow().search ?? "";
  return refresh();
}

search.addEventListener("input", () => {
  const address = addressOf({ search: search.value });
  if ("search" in parametersNow()) {
    history.replaceState(null, "", address);
  } else {
    remember();
    history.pushState(null, "", address);
  }
  clearTimeout(typing);
  typing = setTimeout(refresh, PAUSE_IN_TYPING);
});
search.form.addEventListener("submit", async (event) => {
  event.preventDefault();
  clearTimeout(typing);
  // The results on the page may be those of an earlier text.
  const address = location.hash;
  while (shown.address !== address) {
    if (!(await refresh()) && (shown.isStale || location.hash !== address)) return;
  }
  const first = main.querySelector("#found a");
  first?.focus();
  first?.click();
});
addEventListener("keydown", (event) => {
  const results = [search, ...main.querySelectorAll("#found a")];
  const [at, step] = [results.indexOf(event.target), { ArrowDown: 1, ArrowUp: -1 }[event.key]];
  const target = event.key === "/" && event.target !== search ? search : at >= 0 && results[at + step];
  if (!target || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  target.focus();
});
addEventListener("click", (event) => event.target.closest?.("a") && remember(event.target.closest("a")));
addEventListener("hashchange", followAddress);
addEventListener("visibilitychange", () => document.hidden || refresh());
history.scrollRestoration = "manual";
setInterval(() => shown.isStale && showHeader(), PAUSE);

await followAddress();
for (;;) {
  await new Promise((resume) => setTimeout(resume, PAUSE));
  if (!document.hidden || Date.now() - shown.at > PAUSE_WHILE_HIDDEN) await refresh();
}
