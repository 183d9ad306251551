// Shows FewStep Compare's ranking. It is the node's own output, so ComfyUI keeps it with the workflow's tab and its cache.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { allNodes, element, nodeWithId, replaceStale } from "./common.js";

const STYLE = "min-height: 120px; contain: size; overflow-y: auto; white-space: pre-wrap; user-select: text";
const texts = new WeakMap();

function show(node, output) {
  if (!texts.has(node)) return;
  texts.get(node).textContent = output?.text?.join("\n") ?? "";
  replaceStale(node, texts.get(node));
}

app.registerExtension({
  name: "FewStep.Compare",
  setup() {
    // A comparison that fails or is cancelled must not leave the last one's ranking.
    api.addEventListener("executing", ({ detail: id }) => {
      const node = id && nodeWithId(String(id));
      if (!texts.has(node)) return;
      delete app.nodeOutputs[id];
      show(node);
    });
  },
  nodeCreated(node) {
    if (node.comfyClass !== "FewStepCompare") return;
    texts.set(node, element("div", { className: "fewstep fewstep-ranking", style: STYLE }));
    const options = { serialize: false, hideOnZoom: false, getMinHeight: () => 160 };
    node.addDOMWidget("ranking", "fewstep_ranking", texts.get(node), options).serialize = false;
    node.onExecuted = (output) => show(node, output);
  },
  afterConfigureGraph() {
    for (const [id, node] of allNodes()) show(node, app.nodeOutputs[id]);
  },
  onNodeOutputsUpdated(outputs) {
    if (Object.keys(outputs).length) for (const [id, node] of allNodes()) show(node, outputs[id]);
  },
});
