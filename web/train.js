// Adds the panel and the menu items to the front end.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addTrainNode, listRuns, useInGraph } from "./actions.js";
import { TRAIN, allNodes, ask, element, nodeWithId, rootGraph, setValue, tell, tellingFailure, widget } from "./common.js";
import { CanvasEditor } from "./editors.js";
import { Panel } from "./panel.js";
import { isSampler } from "./speed_up.js";

const REFRESH_MS = 1000;
const ADD = "FewStep: train a faster version";
const WIRED_ADAPTER = "needs FewStep Train, which is muted or gone";
// The inputs that a wired teacher replaces, with the values that they have until the user chooses.
const FILE_PICKERS = { model: "demo", text_encoder: "none", text_encoder_2: "none", text_encoder_3: "none", vae: "none" };

const panels = new WeakMap();
const canTeach = (node) => !!node?.inputs && isSampler(new CanvasEditor(node), node);

function hidePickers(node) {
  const isWired = node.inputs.find(({ name }) => name === "teacher")?.link != null;
  for (const [name, unchosen] of Object.entries(FILE_PICKERS)) {
    const picker = widget(node, name);
    const hidden = isWired && picker.value === unchosen;
    if (hidden === !!picker.hidden) continue;
    picker.hidden = picker.options.hidden = hidden;
    if (!hidden) node.expandToFitContent();
    node.setDirtyCanvas(true, true);
  }
}

// Without its link a loader falls back on its own widget, whose adapter would pass for this run's.
function markLoaders(node) {
  for (const loader of node.getOutputNodes(0) ?? []) {
    const adapter = widget(loader, "adapter");
    if (adapter && new CanvasEditor(loader).get(loader, "adapter")[0] === node) adapter.value = WIRED_ADAPTER;
  }
}

async function refreshPanels() {
  const nodes = [...allNodes()].map(([, node]) => node).filter((node) => panels.has(node));
  nodes.forEach(hidePickers);
  nodes.forEach(markLoaders);
  await Promise.all(nodes.map((node) => panels.get(node).refresh()));
}

async function keepRefreshing() {
  try {
    if (!document.hidden) await refreshPanels();
  } finally {
    setTimeout(keepRefreshing, REFRESH_MS);
  }
}

function after(object, method, action) {
  const before = object[method];
  object[method] = function (...values) {
    const result = before?.apply(this, values);
    action(...values);
    return result;
  };
}

app.registerExtension({
  name: "FewStep.Train",
  commands: [
    { id: "FewStep.Runs", label: "FewStep: all runs", function: tellingFailure(listRuns) },
    {
      id: "FewStep.AddTrainNode",
      label: ADD,
      icon: "pi pi-forward",
      function: tellingFailure(() => {
        const sampler = [...app.canvas.selectedItems].find(canTeach);
        if (!sampler) throw new Error("Select a sampler first.");
        return addTrainNode(sampler);
      }),
    },
  ],
  menuCommands: [{ path: ["FewStep"], commands: ["FewStep.AddTrainNode", "FewStep.Runs"] }],
  getSelectionToolboxCommands: (item) => (canTeach(item) ? ["FewStep.AddTrainNode"] : []),
  getNodeMenuItems(node) {
    if (node.type === TRAIN) return [{ content: "FewStep: use in this graph", callback: tellingFailure(() => useInGraph(node)) }];
    return canTeach(node) ? [{ content: ADD, callback: tellingFailure(() => addTrainNode(node)) }] : [];
  },
  setup() {
    document.head.append(element("link", { rel: "stylesheet", href: new URL("fewstep.css", import.meta.url) }));
    // A name that comes through a link is known only once the node runs.
    api.addEventListener("fewstep.name", ({ detail: [workflow, id, name] }) => {
      if (workflow === rootGraph().id && panels.has(nodeWithId(id))) setValue(nodeWithId(id), "output_name", name);
    });
    api.addEventListener("executed", ({ detail }) => {
      const [run] = detail.output?.fewstep ?? [];
      if (["paused", "stopped"].includes(run?.state)) tell(`${run.name}: ${run.headline}`);
    });
    keepRefreshing();
  },
  nodeCreated(node) {
    if (node.comfyClass === TRAIN) {
      panels.set(node, new Panel(node));
      after(node, "onConfigure", () => hidePickers(node));
    }
    if (!node.comfyClass?.startsWith("FewStep")) return;
    for (const each of node.widgets?.filter(({ name }) => /^(adapter|init)/.test(name)) ?? []) {
      after(each, "callback", (adapter) => ask("keep", { adapter }));
    }
  },
  afterConfigureGraph: refreshPanels,
});
