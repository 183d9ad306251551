// What the scripts share: the server's routes, plain elements, and ways through the canvas.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { TRAIN } from "./queued.js";

export async function ask(route, body) {
  const reply = await api.fetchApi(`/fewstep/${route}`, body && { method: "POST", body: JSON.stringify(body) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// A run's state. If the server refuses its name, or does not answer, that is the state.
export const askRun = (name) =>
  ask(`run?run=${encodeURIComponent(name)}`).catch((error) => ({
    name,
    state: "failed",
    headline: error instanceof TypeError ? "ComfyUI is not running." : error.message,
  }));

// The graph and the train node that a run last trained with, or null.
export const recordedJob = (name) => ask(`job?run=${encodeURIComponent(name)}`);

// Text only ever becomes a text node, since names, prompts and messages come from users.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function tell(detail, severity = "info") {
  app.extensionManager.toast.add({ severity, summary: "FewStep", detail, life: 10000 });
}

export const tellingFailure = (action) => async () => {
  try {
    await action();
  } catch (error) {
    tell(error.response ? String(error) : error.message, "error");
  }
};

// It takes no second click while its action runs.
export function button(label, title, action) {
  const made = element("button", { title }, label);
  made.onclick = async () => {
    made.disabled = true;
    await tellingFailure(action)();
    made.disabled = false;
  };
  return made;
}

export function openDialog(title, ...children) {
  const close = element("button", { onclick: () => dialog.close() }, "Close");
  const dialog = element("dialog", { className: "fewstep" }, element("h3", {}, title), ...children, close);
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export const reportLink = (name) =>
  element("a", { href: api.apiURL(`/fewstep/report?run=${encodeURIComponent(name)}`), target: "_blank" }, "Open the report");

export const viewURL = (file) => api.apiURL(`/view?${new URLSearchParams(file)}`);

export const widget = (node, name) => node.widgets?.find((each) => each.name === name);

// Nodes 2.0 learns of a new value through the callback.
export function setValue(node, name, value) {
  widget(node, name).value = value;
  widget(node, name).callback?.(value, app.canvas, node);
  node.setDirtyCanvas(true);
}

export const rootGraph = () => app.rootGraph ?? app.graph;

// Every node with its id in the queued graph, which inside subgraphs is a path such as 12:3.
export function* allNodes(graph = rootGraph(), path = "") {
  for (const node of graph.nodes) {
    yield [`${path}${node.id}`, node];
    if (node.subgraph) yield* allNodes(node.subgraph, `${path}${node.id}:`);
  }
}

export const nodeWithId = (id) => new Map(allNodes()).get(id);

export const idOf = (node) => [...allNodes()].find(([, each]) => each === node)?.[0];

export const trainNodes = () => [...allNodes()].filter(([, node]) => node.type === TRAIN);

export const runName = (node) => widget(node, "output_name").value;

// After an undo or a change of tab, Nodes 2.0 of ComfyUI v0.3.75 still shows the element of the last node with this id.
export function replaceStale(node, own) {
  if (own.isConnected || node.graph !== app.canvas.graph) return;
  document.querySelector(`[data-node-id="${CSS.escape(node.id)}"] [class="${own.className}"]`)?.replaceWith(own);
}

// One step of the workflow's undo history.
export function asOneEdit(edit) {
  app.canvas.emitBeforeChange();
  try {
    return edit();
  } finally {
    app.canvas.emitAfterChange();
  }
}

export function goTo(node) {
  if (app.canvas.graph !== node.graph) app.canvas.setGraph(node.graph);
  app.canvas.selectNode(node);
  app.canvas.centerOnNode(node);
}
