// The first view: what needs attention, and then how the replica is doing.

import { element } from "./dom.js";
import { graph } from "./graph.js";
import { context, count, duration, faint, keyLink, line, link, linked, message, nextRun, note, objectLink, pill, row, rows, runRow, section, summaryRow, table, when } from "./parts.js";

const MAX_RECENT = 8;

const badCount = (number) => element("span", number ? "missing" : "", count(number));

// One object or key that needs attention. `others` leads to those with the same reason.
export function caseRow(item, state, key, others) {
  return row(
    key,
    line(item.object ? objectLink(item.object) : keyLink(item.key), others, item.key && faint(item.failures > 0 && `${count(item.failures)} failed in a row · `, nextRun(item))),
    message(item.message, state),
  );
}

function trouble({ state, count: total, reasons }) {
  const unlisted = reasons.reduce((rest, reason) => rest - reason.count, total);
  const reasonRow = ({ reason, count: alike, first }) => caseRow(first, state, reason, alike > 1 && link({ state, reason }, element("strong", "", `and ${count(alike - 1)} more like it`)));
  return section(
    state,
    [pill(state, `${count(total)} ${state}`), link({ state }, "List all")],
    rows(reasons.map(reasonRow)),
    unlisted > 0 && note(link({ state }, `And ${count(unlisted)} with other reasons`)),
  );
}

function calm({ phase, lock, shards }) {
  if (phase === "reconciling" || shards?.held.length) {
    return note(`Nothing is failing, waiting or refused${shards ? " in this replica's shards" : ""}.`);
  }
  return note(`This replica is not reconciling${lock?.holder && lock.holder !== lock.identity ? `. The leader, ${lock.holder}, knows which objects fail or wait` : " yet"}.`);
}

function ranges(numbers) {
  const starts = numbers.filter((number) => !numbers.includes(number - 1));
  const ends = numbers.filter((number) => !numbers.includes(number + 1));
  return starts.map((start, at) => (start === ends[at] ? start : `${start}–${ends[at]}`)).join(", ") || "none";
}

function shardList({ count: total, holders }, lock) {
  const free = [...Array(total).keys()].filter((shard) => holders.every(({ shards }) => !shards.includes(shard)));
  const holderRow = ({ replica, shards }) => row(replica, line(element("code", "", replica), replica === lock?.identity && faint("this replica"), ranges(shards)));
  return section("shards", `${count(total)} shards`, rows([holders.map(holderRow), free.length > 0 && row("", line(pill("failing", "Nobody holds"), ranges(free)))]));
}

const rolloutOf = ({ limit, restarting, waiting }) =>
  section(
    "rollout",
    "Paced rollout",
    note(`At most ${count(limit)} may restart at once. `, waiting > 0 ? link({ state: "waiting" }, `${count(waiting)} waiting for a turn`) : "None waiting for a turn", "."),
    rows(restarting.map((workload) => summaryRow(workload, "Restarting"))),
  );

const memberList = (members, more) =>
  section(
    "members",
    "Member clusters",
    rows(members.map(({ name, state, objects, reason }) => row(name, line(link({ search: `* in the cluster ${name}` }, name), pill(state), faint(`${count(objects)} objects`)), message(reason, state)))),
    more > 0 && note(`And ${count(more)} more.`),
  );

const QUEUE_COLUMNS = [
  ["Controller", "", ({ controller }) => controller],
  ["Keys", "", ({ kind, isGroups }) => [link({ search: kind }, kind), isGroups && faint(" groups")]],
  ["State", "", ({ state }) => pill(state)],
  ["Running", "number", ({ running, concurrency }) => [count(running), faint(` of ${concurrency}`)]],
  ["Due", "number", ({ due }) => count(due)],
  ["Later", "number", ({ waiting }) => count(waiting)],
  ["Failing", "number", ({ failing }) => badCount(failing)],
];

const CACHE_COLUMNS = [
  ["Watch", "text", ({ name }) => name],
  ["State", "", ({ state }) => pill(state)],
  ["Objects", "number", ({ objects }) => count(objects)],
  ["Undecodable", "number", ({ undecodable }) => badCount(undecodable)],
  ["Last heard", "number", ({ state, silenceSeconds }) => state !== "absent" && (silenceSeconds < 1 ? "now" : `${duration(silenceSeconds)} ago`)],
];

export function overview(status) {
  const { attention, problems, lock, shards, rollout, members, queues, caches, running, recent } = status;
  const runs = [...running, ...recent].slice(0, MAX_RECENT);
  const loss = lock?.lastLoss;
  return [
    problems.length > 0 && section("problems", pill("failing", "Problems"), rows(problems.map((problem) => row(problem, message(problem, "failing"))))),
    loss && section("loss", [pill("waiting", "The lock was lost"), faint(when(loss.at))], element("p", "", "This replica ", linked(loss.reason), ". Its hooks stopped, so that another replica could take over.")),
    attention.length + problems.length > 0 && context.otherLeader && section("standby", "This replica is a standby", note(`It does not know which objects fail or wait. The leader, ${context.otherLeader}, does.`)),
    attention.map(trouble),
    attention.length + problems.length === 0 && section("calm", "Needs attention", calm(status)),
    rollout && rollout.restarting.length + rollout.waiting > 0 && rolloutOf(rollout),
    shards?.count > 0 && shardList(shards, lock),
    members.length > 0 && memberList(members, status.moreMembers),
    section("recent", "Running now, and the keys that last wrote or failed", runs.length ? rows(runs.map((run) => runRow(run, { isBrief: true }))) : note("Nothing yet.")),
    queues.length > 0 && section("queues", "Queues", table(queues, ({ controller, queue }) => `${controller} ${queue}`, QUEUE_COLUMNS)),
    section("caches", "Caches", caches.length ? table(caches, ({ name }) => name, CACHE_COLUMNS) : note("None is running."), status.moreCaches > 0 && note(`And ${count(status.moreCaches)} more.`)),
    section("graph", "What is read and written", element("div", { class: "scrolls", tabindex: "0" }, graph(status.operator.controllers))),
  ];
}
