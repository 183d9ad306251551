// The panel of FewStep Train: its buttons, the Fast / Original switch, and the state that nodes/train/status.py describes.
import { app } from "../../scripts/app.js";
import { check, gatherPrompts, saveConfig } from "./actions.js";
import { chart } from "./chart.js";
import { ask, askRun, button, element, goTo, idOf, nodeWithId, recordedJob, reportLink, runName, setValue, tell } from "./common.js";
import { replaceStale, tellingFailure, viewURL } from "./common.js";
import { fastAdapter, setFastSteps, switchToFast, switchToOriginal } from "./fast.js";
import { idleInputs, showsMore, toggleMore } from "./inputs.js";
import { taughtPass } from "./passes.js";
import { changesBetween, settled } from "./queued.js";
import { Buttons, GOING, RUN_BUTTONS, listRuns, roundText } from "./runs.js";

const HEIGHT = 400;
const MOST_CHANGES = 5;
const OFF_MODES = [2, 4];

const isUnstarted = (run) => ["new", "checked", "failed"].includes(run.state) && !run.adapter;
const line = (className) => (text) => text && element("p", { className }, text);

export class Panel {
  run = {};
  changes = [];
  headline = element("p");
  rest = element("div");

  constructor(node) {
    this.node = node;
    const table = {
      "Gather my prompts": ["Adds the prompts of the pictures that you saved with this model", isUnstarted, gatherPrompts],
      Check: ["Says the time and the memory that training will take. Trains nothing", isUnstarted, check],
      ...RUN_BUTTONS,
      "Show the node": ["Goes to the node at fault", () => nodeWithId(this.error?.culprit), () => goTo(nodeWithId(this.error.culprit))],
      "Save as config": ["Writes this job for train.py", (run) => showsMore(node) && !GOING.includes(run.state), saveConfig],
      "All runs": ["Lists the runs, with their buttons, verdicts and reports", () => true, listRuns],
    };
    this.buttons = new Buttons(table, () => [runName(node), node]);
    const andDraw = (action) => async () => {
      await action(node);
      this.draw();
    };
    this.more = button("More settings", "Shows or hides the other inputs", andDraw(toggleMore));
    this.buttons.element.append(this.more);
    this.fast = button("Fast", "Draws this graph with the run's latest adapter", andDraw(switchToFast));
    this.original = button("Original", "Draws this graph as you made it", andDraw(switchToOriginal));
    const onchange = tellingFailure(andDraw(() => setFastSteps(node, Number(this.steps.value))));
    this.steps = element("select", { ariaLabel: "Steps under Fast", onchange });
    this.switch = element("div", { className: "switch", hidden: true }, this.steps, this.fast, this.original);
    this.picker = dataPicker(node);
    const status = element("div", { className: "status", tabIndex: 0 }, this.headline, this.rest);
    // Nodes 2.0 would zoom the canvas in place of scrolling.
    status.dataset.captureWheel = "true";
    status.onpointerenter = () => document.activeElement?.matches("input, textarea, select") || status.focus({ preventScroll: true });
    this.element = element("div", { className: "fewstep fewstep-train" }, this.picker, this.switch, this.buttons.element, status);
    // A click must not select this node, since a button may have selected another.
    const options = { serialize: false, selectOn: [], getMinHeight: () => HEIGHT };
    // The option keeps it out of the queued graph, and the property out of the saved workflow.
    node.addDOMWidget("status", "fewstep_status", this.element, options).serialize = false;
  }

  // A failure belongs to the node that asked, which may not be the one whose run it is.
  get error() {
    const { error, state } = this.run;
    return error && (state === "failed" || error.asker === idOf(this.node)) ? error : undefined;
  }

  async refresh() {
    const [last, run] = [this.run, await askRun(runName(this.node))];
    const hasEnded = last.name === run.name && GOING.includes(last.state) && !GOING.includes(run.state);
    const hasEndedRound = last.name === run.name && last.result !== run.result;
    if ((hasEnded || hasEndedRound) && run.adapter) app.refreshComboInNodes();
    if (hasEnded && run.state === "finished" && fastAdapter(this.node)?.run === run.name) {
      await tellingFailure(() => switchToFast(this.node, { alone: true }))();
    }
    this.run = run;
    if (last.name !== run.name) this.changes = [];
    else if (last.state !== run.state) await this.compareGraphs();
    this.draw();
  }

  // `graph` is about to be queued, and `report` says what Fast makes of it.
  noteQueued(graph, id, report) {
    Object.assign(this, { queued: { graph, id }, report });
    tellingFailure(() => this.compareGraphs())();
  }

  async compareGraphs() {
    if (!this.queued || !this.run.adapter) return;
    const [{ graph, id }, job] = [this.queued, await recordedJob(this.run.name)];
    const began = job && settled(job.graph);
    const [was, is] = [job && taughtPass(began, job.node_id), taughtPass(graph, id)];
    const changes = was && is ? changesBetween(began, was, graph, is) : [];
    if (changes.length && !this.changes.length) tell(`${this.run.name} keeps the graph that it began with. ${changes[0]}`, "warn");
    this.changes = changes;
    this.draw();
  }

  drawSteps({ counts = [], steps }) {
    this.steps.hidden = counts.length < 2;
    // Drawing it again would close the list while the user chooses.
    const shown = JSON.stringify([counts, steps]);
    if (this.drawnSteps === shown) return;
    this.drawnSteps = shown;
    this.steps.replaceChildren(...counts.map((count) => new Option(count === 1 ? "1 step" : `${count} steps`, count, false, count === steps)));
  }

  draw() {
    const { node, run } = this;
    replaceStale(node, this.element);
    const adapter = !OFF_MODES.includes(node.mode) && fastAdapter(node);
    this.headline.className = `headline ${run.state}`;
    // While it trains, the detail is its losses, which change too fast to read and would move the pictures.
    const headline = [run.headline, run.state === "finished" && run.detail].filter(Boolean).join("\n");
    this.headline.title = run.detail ?? "";
    if (this.headline.textContent !== headline) this.headline.textContent = headline;
    this.buttons.show(run);
    this.more.textContent = showsMore(node) ? "Fewer settings" : "More settings";
    this.picker.hidden = !showsMore(node);
    this.switch.hidden = !(run.adapter || adapter);
    this.fast.ariaPressed = !!adapter;
    this.original.ariaPressed = !adapter;
    this.drawSteps(adapter || {});
    const warnings = [...(adapter ? (this.report?.slow ?? []) : []), ...idleInputs(node)];
    if (this.changes.length) {
      const cure = "The run keeps the graph that it began with. To learn this one, choose a new output_name.";
      warnings.push([...this.changes.slice(0, MOST_CHANGES), cure].join("\n"));
    }
    let position = adapter && `Fast, with ${adapter.name}. ${this.report?.summary ?? ""}`;
    if (adapter && run.result && (adapter.run !== run.name || adapter.result !== run.result)) position += " Press Fast again for the newer adapter.";
    if (adapter && run.state === "new" && adapter.run === run.name) position += " Its run is not here. To train anew, switch to Original.";
    const shown = { ...run, headline: null, detail: null, error: run.state !== "failed" && this.error?.text, position, own: warnings };
    // Drawn again only when it changes, so that the picture does not flicker and text can be selected.
    if (this.drawn !== (this.drawn = JSON.stringify(shown))) this.rest.replaceChildren(...details(shown));
  }
}

// The verdict's first line stands above the pictures and its reasons below, so that both it and they are in view.
function details(run) {
  const { name, error, position, own, verdict, has_report, picture, rounds, warnings = [], notes = [] } = run;
  const [, ...reasons] = verdict?.split("\n") ?? [];
  const figures = element("div", { className: "figures" });
  if (picture) {
    const [filename, ...folders] = picture[0].split("/").reverse();
    const src = viewURL({ filename, subfolder: ["fewstep", name, ...folders].join("/"), type: "output", t: picture[1] });
    figures.append(element("a", { href: src, target: "_blank" }, element("img", { src, alt: "Teacher and student" })));
  }
  const beside = [chart(rounds?.points ?? []), line("outlook")(rounds?.outlook), has_report && reportLink(name)].filter(Boolean);
  if (beside.length) figures.append(element("div", {}, ...beside));
  const above = [line("failed")(error), line("position")(position), ...own.map(line("warning")), line("verdict")(roundText(run))];
  // The outlook already stands beside the chart.
  const others = reasons.filter((each) => each !== rounds?.outlook);
  const below = [line("reasons")(others.join("\n")), ...warnings.map(line("warning"))];
  return [...above, figures, ...below, ...notes.map(line("note"))].filter(Boolean);
}

function dataPicker(node) {
  const picker = element("select", { ariaLabel: "Pick data from the input folder", hidden: true });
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
