// The panel of FewStep Train: a picker for `data`, and the status that nodes/train_status.py sends.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const NODE = "FewStepTrain";
const PANEL_HEIGHT = 230;
const STYLE = `
.fewstep-train { display: flex; flex-direction: column; gap: 6px; font: 12px sans-serif; color: var(--input-text) }
.fewstep-train select { flex: none; width: 100%; padding: 3px; font: inherit; color: inherit;
  background: var(--comfy-input-bg); border: 1px solid var(--border-color); border-radius: 6px }
.fewstep-train .status { flex: 1 1 0; min-height: 0; overflow-y: auto; white-space: pre-wrap;
  overflow-wrap: anywhere; user-select: text }
.fewstep-train .status > * { display: block; margin: 0 0 5px }
.fewstep-train .headline { font-weight: bold }
.fewstep-train .failed, .fewstep-train .warning { padding-left: 6px; border-left: 3px solid #e0a020 }
.fewstep-train .failed { border-color: #e5484d }
.fewstep-train .warning { max-height: 5em; overflow-y: auto }
.fewstep-train .status > .note { margin: 0; opacity: .8 }
.fewstep-train a { color: inherit; text-decoration: underline }`;

const panels = new WeakMap();
// Nodes are made anew when the user returns to a workflow's tab, so their last status is kept here.
const statuses = new Map();

function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function dataPicker(node) {
  const picker = element("select", { ariaLabel: "Pick data from the input folder" });
  let listed;
  async function refresh() {
    const names = await (await api.fetchApi("/fewstep/data")).json();
    if (JSON.stringify(names) === listed) return;
    listed = JSON.stringify(names);
    const title = names.length ? "Pick data from the input folder" : "The input folder holds no data yet";
    picker.replaceChildren(new Option(title, ""), ...names.map((name) => new Option(name, name)));
  }
  picker.onpointerenter = picker.onfocus = refresh;
  picker.onchange = () => {
    const data = node.widgets.find((widget) => widget.name === "data");
    data.value = picker.value;
    data.callback?.(data.value);
    picker.value = "";
    node.setDirtyCanvas(true);
  };
  refresh();
  return picker;
}

function show(node, status) {
  const line = (className) => (textContent) => element("p", { className, textContent });
  const href = api.apiURL(`/fewstep/report?run=${encodeURIComponent(status.report)}`);
  panels.get(node)?.replaceChildren(
    line(`headline ${status.state}`)(status.headline),
    ...(status.report ? [element("a", { href, target: "_blank", textContent: "Open the report" })] : []),
    ...status.warnings.map(line("warning")),
    ...status.notes.map(line("note")),
  );
}

function showInOpenWorkflow(status) {
  const root = app.rootGraph ?? app.graph;
  if (status.workflow !== root.id) return;
  // Inside subgraphs, an id is a path such as 12:3.
  const node = status.node.split(":").reduce((outer, id) => outer?.subgraph?.getNodeById(id), { subgraph: root });
  if (node) show(node, status);
}

app.registerExtension({
  name: "FewStep.Train",
  setup() {
    document.head.append(element("style", { textContent: STYLE }));
    api.addEventListener("fewstep.train", ({ detail: status }) => {
      statuses.set(`${status.workflow} ${status.node}`, status);
      showInOpenWorkflow(status);
      if (status.adapter) app.refreshComboInNodes();
    });
  },
  nodeCreated(node) {
    if (node.comfyClass !== NODE) return;
    const panel = element("div", { className: "fewstep-train" });
    panels.set(node, element("div", { className: "status" }));
    panel.append(dataPicker(node), panels.get(node));
    const options = { serialize: false, getMinHeight: () => PANEL_HEIGHT };
    // The option keeps it out of the queued graph, and the property out of the saved workflow.
    node.addDOMWidget("status", "fewstep_status", panel, options).serialize = false;
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      if (output?.fewstep) show(node, output.fewstep[0]);
    };
  },
  afterConfigureGraph() {
    statuses.forEach(showInOpenWorkflow);
  },
});
