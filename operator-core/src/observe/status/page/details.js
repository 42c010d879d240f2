// The views that a link leads to: an object, a key, a list of what needs attention, and the results of a search.

import { element } from "./dom.js";
import { caseRow } from "./overview.js";
import { addressOf, context, count, faint, keyLink, labelOf, line, linked, message, nextRun, note, objectLink, pager, pill, row, rows, runRow, section, summaryRow, toneOf, when } from "./parts.js";

const MAX_WAKERS = 20;

// The heading takes the focus after a link has been followed.
const heading = (...children) => element("h2", { id: "heading", class: "line", tabindex: "-1" }, children);
const answer = (state, title, ...children) => element("section", { id: "answer", class: toneOf(state) }, heading(title, pill(state)), children);

const runList = (runs, isOwn) => section("runs", "Runs, newest first", runs.length ? rows(runs.map((run) => runRow(run, { showsKey: !isOwn(run.key) }))) : note("This replica remembers none."));

const wakers = ({ wokenBy = [] }) =>
  wokenBy.length > 0 && element("div", "", faint("Also runs on a change to "), linked(wokenBy.slice(0, MAX_WAKERS).join(", ")), wokenBy.length > MAX_WAKERS && faint(` and ${count(wokenBy.length - MAX_WAKERS)} more`));

function conditionRow({ path, type, status, reason, message: text, lastTransitionTime, isOutdated, isBad }) {
  const tone = isBad ? "failing" : status === "True" ? "ready" : "";
  return row(
    `${path} ${type}`,
    line(element("strong", "", type), pill(tone, status), reason, lastTransitionTime && faint("changed ", when(lastTransitionTime)), path !== "status.conditions" && faint(`in ${path}`), isOutdated && pill("waiting", "for an earlier generation")),
    message(text),
  );
}

function keyRow(standing, object) {
  const { key, isMembership, elsewhere } = standing;
  const what = key.title === object.title ? "Reconciled" : [faint(isMembership ? "Member of " : "Reconciled with "), keyLink(key)];
  return row(addressOf(key), line(element("span", "", what, faint(` in the controller ${key.controller} · `, elsewhere ?? nextRun(standing)))), wakers(standing));
}

export function objectView({ object, state, answer: sentence, deletedAt, conditions, owner, children, hasMoreChildren, keys, runs }) {
  const related = [owner && summaryRow(owner, "Owner"), keys.map((key) => keyRow(key, object))].flat().filter(Boolean);
  return [
    answer(state, object.title, element("p", "", linked(sentence, object.title)), deletedAt && note("Deleted ", when(deletedAt))),
    conditions.length > 0 && section("conditions", "Conditions", rows(conditions.map(conditionRow))),
    related.length > 0 && section("related", "Owner, groups and hooks", rows(related)),
    children.length > 0 && section("children", "Children", rows(children.map((child) => summaryRow(child))), hasMoreChildren && note("It has more. Search for them by name.")),
    (runs.length > 0 || keys.length > 0) && runList(runs, (key) => key.title === object.title),
  ];
}

function standingOf({ error, note: remark, elsewhere, holdUp, state, isWoken, members, runs }) {
  if (error) return ["failing", `It fails: ${error}`];
  if (elsewhere) return ["elsewhere", `This replica does not work on it. ${elsewhere}.`];
  if (state === "absent") return ["absent", "There is no such group. It has no members, or the link is wrong."];
  if (remark && state) return ["waiting", `It is ${remark}.`];
  if (holdUp) return ["waiting", `It is not being reconciled, because ${holdUp}.`];
  if (members?.refused > 0) return ["refused", `${count(members.refused)} of its ${count(members.total)} members are refused or not ready.`];
  if (state === "running") return [state, "It is being reconciled."];
  if (state === "due" || isWoken) return ["due", "It is in the queue."];
  if (state) return ["fine", "It is fine. It has been reconciled, and nothing is left to do."];
  return runs.length ? [runs[0].result, runs[0].error ?? "It is an init hook or a task, and has no queue."] : ["unknown", "This replica remembers no run of it."];
}

// A group, an init hook or a task.
export function keyView(story, parameters) {
  const { members, named, runs } = story;
  const [state, sentence] = standingOf(story);
  return [
    answer(
      state,
      labelOf(story.title ?? runs[0]?.key.title ?? parameters.name),
      element("p", "", linked(sentence), named?.exists === false && [" ", objectLink(named.object), " does not exist."]),
      note(`In the controller ${parameters.controller}`, story.state && [" · ", nextRun(story)], named?.exists && [" · named after ", objectLink(named.object)]),
      wakers(story),
    ),
    members?.total > 0 && section("group", `${count(members.total)} members`, rows(members.items.map((member) => summaryRow(member))), pager(parameters, members)),
    runList(runs, () => true),
  ];
}

export function listView(list, parameters) {
  const { state, reason } = parameters;
  const items = list.items.map((item) => caseRow(item, state, addressOf(item.key ?? item.object)));
  const title = heading(pill(state, `${count(list.total)} ${state}`), reason && "for one reason");
  return element("section", { id: "list" }, title, items.length ? rows(items) : note("None is left."), pager(parameters, list));
}

export function searchView({ objects, hasMoreObjects, keys, hasMore }, { search }) {
  const groups = keys.filter(({ title }) => labelOf(title) !== title);
  const found = [
    objects.map((object) => row(addressOf(object), line(objectLink(object), object.isDeleted && pill("deleted")))),
    groups.map((key) => row(addressOf(key), line(keyLink(key), faint(key.controller)))),
  ].flat();
  return element(
    "section",
    { id: "found" },
    heading(`Results for “${search}”`),
    found.length ? rows(found) : note("No object in this replica's caches has such a name. Try a name, namespace/name, or Kind namespace/name."),
    context.otherLeader && note(`This replica is a standby. The leader, ${context.otherLeader}, also knows the objects that were just deleted.`),
    (hasMoreObjects || (hasMore && groups.length > 0)) && note("There are more. Type more of the name."),
  );
}

export const problemView = (text) => element("section", { id: "answer" }, heading("This link leads nowhere"), element("p", "", text, " ", element("a", { href: "#" }, "Go to the overview"), ", or search for the name."));
