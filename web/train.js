// Adds the panel and the menu items to the front end.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addTrainNode, canTeach } from "./actions.js";
import { ask, element, nodeWithId, rootGraph, setValue, tell, tellingFailure, trainNodes, widget } from "./common.js";
import { fastAdapter, rewriteQueuedGraphs, switchToFast, switchToOriginal } from "./fast.js";
import { addLayOut } from "./inputs.js";
import { Panel } from "./panel.js";
import { TRAIN } from "./queued.js";
import { listRuns, refreshRuns } from "./runs.js";

const REFRESH_MS = 1000;
const ADD = "FewStep: train a faster version";
const WIRED_ADAPTER = "needs FewStep Train, which is muted or gone";
const WIDTH = 500;

const panels = new WeakMap();

// Without its link a loader falls back on its own widget, whose adapter would pass for this run's.
function markLoaders(node) {
  for (const loader of node.getOutputNodes(0) ?? []) {
    const [adapter, slot] = [widget(loader, "adapter"), loader.findInputSlot("adapter")];
    if (adapter && slot >= 0 && loader.getInputNode(slot) === node) adapter.value = WIRED_ADAPTER;
  }
}

async function refreshPanels() {
  const nodes = trainNodes().map(([, node]) => node).filter((node) => panels.has(node));
  nodes.forEach((node) => node.fewstepLayOut());
  nodes.forEach(markLoaders);
  await Promise.all(nodes.map((node) => panels.get(node).refresh()));
  await refreshRuns(nodes.map((node) => panels.get(node).run));
}

// ComfyUI's own report can bury our sentence in a log. A train node shows its errors itself.
function showErrorsOnNodes() {
  const write = (nodeId, text) => api.dispatchCustomEvent("progress_text", { nodeId, text });
  let marked;
  api.addEventListener("execution_start", () => {
    if (marked) write(marked, " "); // The front end ignores an empty text.
    marked = undefined;
  });
  api.addEventListener("execution_error", ({ detail }) => {
    if (!detail.exception_type?.endsWith("FewStepError") || detail.node_type === TRAIN) return;
    const [id, text] = [String(detail.node_id), detail.exception_message.trim()];
    // The nodes that Fast adds are not on the canvas.
    if (nodeWithId(id)) write((marked = id), text);
    else tell(text, "error");
  });
}

async function keepRefreshing() {
  try {
    if (!document.hidden) await refreshPanels();
  } catch (error) {
    console.warn("FewStep could not refresh its runs.", error);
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
    if (node.type === TRAIN) {
      const [content, action] = fastAdapter(node) ? ["FewStep: switch to Original", switchToOriginal] : ["FewStep: switch to Fast", switchToFast];
      return [{ content, callback: tellingFailure(() => action(node)) }];
    }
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
    showErrorsOnNodes();
    rewriteQueuedGraphs((node) => panels.get(node));
    keepRefreshing();
  },
  nodeCreated(node) {
    if (node.comfyClass === TRAIN) {
      panels.set(node, new Panel(node));
      addLayOut(node);
      node.size[0] = WIDTH;
      node.fewstepLayOut(true);
      after(node, "onConfigure", () => node.fewstepLayOut());
    }
    if (!node.comfyClass?.startsWith("FewStep")) return;
    for (const each of node.widgets?.filter(({ name }) => /^(adapter|init)/.test(name)) ?? []) {
      after(each, "callback", (adapter) => ask("keep", { adapter }));
    }
  },
  afterConfigureGraph: () => refreshPanels().catch(console.warn),
});
