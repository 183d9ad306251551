// The panel of FewStep Train: a picker for `data`, the buttons, and the state that nodes/train_status.py describes.
import { app } from "../../scripts/app.js";
import { hold, listRuns, resume, runName, saveConfig, tryNow, useInGraph } from "./actions.js";
import { ask, element, goTo, nodeWithId, reportLink, setValue, tellingFailure, viewURL } from "./common.js";

const HEIGHT = 230;
const GOING = ["training", "waiting"];
const HALTED = ["paused", "stopped", "interrupted"];
const feedsLoader = (node) => node.outputs[0].links?.length > 0;
// Each with its tooltip, when it shows, and what it does.
const BUTTONS = {
  Pause: ["Saves, and waits for Resume", (run) => GOING.includes(run.state), (node) => hold(node, "paused")],
  Resume: ["Goes on from the last save", (run) => HALTED.includes(run.state), resume],
  Stop: [
    "Saves, and makes the newest snapshot this node's adapter",
    (run) => [...GOING, "paused", "interrupted"].includes(run.state),
    (node) => hold(node, "stopped"),
  ],
  "Try it now": ["Draws your prompt with the newest snapshot and without", (run) => run.adapter, tryNow],
  "Use in this graph": [
    "Puts the adapter and its sampler in place of yours",
    (run, node) => run.adapter && ["finished", "stopped"].includes(run.state) && !feedsLoader(node),
    useInGraph,
  ],
  "Show the node": ["Goes to the node at fault", (run) => run.culprit, (_, run) => goTo(nodeWithId(run.culprit))],
  "Save as config": ["Writes this job for train.py", (run) => !GOING.includes(run.state), saveConfig],
  "All runs": ["Lists the runs, with their verdicts and reports", () => true, listRuns],
};

export class Panel {
  run = {};
  headline = element("p");
  rest = element("div");

  constructor(node) {
    this.node = node;
    this.buttons = Object.entries(BUTTONS).map(([label, [title, , action]]) => {
      const onclick = tellingFailure(() => action(node, this.run));
      return element("button", { title, onclick, hidden: true }, label);
    });
    const status = element("div", { className: "status" }, this.headline, this.rest);
    const parts = [dataPicker(node), element("div", { className: "buttons" }, ...this.buttons), status];
    const panel = element("div", { className: "fewstep fewstep-train" }, ...parts);
    // A click must not select this node, since a button may have selected another.
    const options = { serialize: false, selectOn: [], getMinHeight: () => HEIGHT };
    // The option keeps it out of the queued graph, and the property out of the saved workflow.
    node.addDOMWidget("status", "fewstep_status", panel, options).serialize = false;
  }

  async refresh() {
    const failed = (error) => ({ state: "failed", headline: error instanceof TypeError ? "ComfyUI is not running." : error.message });
    const [last, run] = [this.run, await ask(`run?run=${encodeURIComponent(runName(this.node))}`).catch(failed)];
    this.run = run;
    this.headline.className = `headline ${run.state}`;
    const headline = [run.headline, run.detail].filter(Boolean).join("\n");
    if (this.headline.textContent !== headline) this.headline.textContent = headline;
    Object.values(BUTTONS).forEach(([, shows], index) => (this.buttons[index].hidden = !shows(run, this.node)));
    // Drawn again only when it changes, so that the picture does not flicker and text can be selected.
    const steady = (each) => JSON.stringify({ ...each, headline: null, detail: null });
    if (steady(last) !== steady(run)) this.rest.replaceChildren(...details(run));
    if (GOING.includes(last.state) && !GOING.includes(run.state) && run.adapter) app.refreshComboInNodes();
  }
}

function details({ name, verdict, has_report, picture, warnings = [], notes = [] }) {
  const line = (className) => (text) => element("p", { className }, text);
  const parts = [verdict && line("verdict")(verdict), has_report && reportLink(name), ...warnings.map(line("warning"))];
  if (picture) {
    const [filename, ...folders] = picture[0].split("/").reverse();
    const src = viewURL({ filename, subfolder: ["fewstep", name, ...folders].join("/"), type: "output", t: picture[1] });
    parts.push(element("a", { href: src, target: "_blank" }, element("img", { src, alt: "Teacher and student" })));
  }
  return [...parts.filter(Boolean), ...notes.map(line("note"))];
}

function dataPicker(node) {
  const picker = element("select", { ariaLabel: "Pick data from the input folder" });
  let listed;
  async function refresh() {
    const names = await ask("data");
    if (JSON.stringify(names) === listed) return;
    listed = JSON.stringify(names);
    const title = names.length ? "Pick data from the input folder" : "The input folder holds no data yet";
    picker.replaceChildren(new Option(title, ""), ...names.map((name) => new Option(name, name)));
  }
  picker.onpointerenter = picker.onfocus = refresh;
  picker.onchange = () => {
    setValue(node, "data", picker.value);
    picker.value = "";
  };
  refresh();
  return picker;
}
