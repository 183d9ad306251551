// A run's buttons, and the two views that need no node: All runs, and a strip for a run whose node is gone.
import { hold, resume, useInGraph } from "./actions.js";
import { askRun, ask, button, element, openDialog, reportLink, runName, trainNodes } from "./common.js";
import { tryNow } from "./trial.js";

export const GOING = ["training", "waiting"];
const HALTED = ["paused", "stopped", "interrupted"];

// Each with its tooltip, when it shows, and what it does.
export const RUN_BUTTONS = {
  Pause: ["Saves, and waits for Resume", (run) => GOING.includes(run.state), (name) => hold(name, "paused")],
  Resume: [
    "Goes on from the last save, with the graph that the run began with",
    (run) => HALTED.includes(run.state) || (run.state === "failed" && run.adapter),
    resume,
  ],
  Stop: [
    "Saves, and makes the newest snapshot the run's adapter",
    (run) => [...GOING, "paused", "interrupted"].includes(run.state),
    (name) => hold(name, "stopped"),
  ],
  "Try it now": ["Draws your prompt with the newest snapshot and without", (run) => run.adapter || run.state === "training", tryNow],
};
const USE = { "Use in this graph": ["Switches the open workflow to Fast, with this run's adapter", (run) => run.adapter, useInGraph] };

// The verdict's first line. Until the run is finished, it also says which round's adapter was judged.
export function roundText({ state, result, verdict, verdict_step }) {
  if (!verdict) return state === "training" && !result ? "This is the first round. It ends with an adapter and a verdict." : undefined;
  const [said] = verdict.split("\n");
  if (state === "finished") return said;
  const usable = GOING.includes(state) ? " You can use that adapter while the next round trains." : "";
  return `After the round that ended at step ${verdict_step}: ${said}${usable}`;
}

const nodeOf = (name) => trainNodes().find(([, node]) => runName(node) === name)?.[1];

export class Buttons {
  element = element("div", { className: "buttons" });

  // `subject()` gives the run's name and its node, as they are when a button is pressed.
  constructor(table, subject) {
    this.table = Object.values(table);
    this.element.append(...Object.entries(table).map(([label, [title, , action]]) => button(label, title, () => action(...subject()))));
    this.show({});
  }

  show(run) {
    this.table.forEach(([, shows], index) => (this.element.children[index].hidden = !shows(run)));
  }
}

class Row {
  state = element("td");
  report = element("td");

  constructor(name, table) {
    this.report.append(reportLink(name));
    this.buttons = new Buttons(table, () => [name, nodeOf(name)]);
    this.element = element("tr", {}, element("td", {}, name), this.state, element("td", {}, this.buttons.element), this.report);
  }

  show(run) {
    const text = [run.headline, roundText(run)].filter(Boolean).join("\n");
    if (this.state.textContent !== text) this.state.textContent = text;
    this.report.firstChild.hidden = !run.has_report;
    this.buttons.show(run);
  }
}

let refreshList;

export async function listRuns() {
  const [table, rows] = [element("table"), new Map()];
  const dialog = openDialog("Runs in output/fewstep", table);
  refreshList = async () => {
    for (const run of dialog.open ? await ask("runs") : []) {
      if (!rows.has(run.name)) table.append(rows.set(run.name, new Row(run.name, { ...RUN_BUTTONS, ...USE })).get(run.name).element);
      rows.get(run.name).show(run);
    }
  };
  await refreshList();
  if (!rows.size) table.before(element("p", {}, "None yet."));
}

const strip = element("table", { className: "fewstep fewstep-strip" });
const watched = new Map();

// From now on the run stays in view, until it has ended and the user closes its row.
function watch({ name, state }) {
  if (!GOING.includes(state) || watched.has(name)) return;
  const forget = () => watched.get(name).element.remove() ?? watched.delete(name);
  watched.set(name, new Row(name, { ...RUN_BUTTONS, Close: ["It stays in All runs", (run) => !GOING.includes(run.state), forget] }));
}

// `shown` are the runs that the train nodes of the open workflow show.
export async function refreshRuns(shown) {
  if (!strip.isConnected) {
    document.body.append(strip);
    (await ask("runs")).forEach(watch);
  }
  shown.forEach(watch);
  for (const [name, row] of watched) {
    const onNode = shown.find((run) => run.name === name);
    if (onNode) {
      row.element.remove();
      if (!GOING.includes(onNode.state)) watched.delete(name);
    } else {
      row.show(await askRun(name));
      if (watched.has(name) && !row.element.isConnected) strip.append(row.element);
    }
  }
  await refreshList?.();
}
