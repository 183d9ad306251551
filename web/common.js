// What the scripts share: the server's routes, plain elements, and ways through a graph.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const TRAIN = "FewStepTrain";

export async function ask(route, body) {
  const reply = await api.fetchApi(`/fewstep/${route}`, body && { method: "POST", body: JSON.stringify(body) });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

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

export const idOf = (node) => [...allNodes()].find(([, each]) => each === node)[0];

// The ids of a queued graph's node and of all that it feeds.
export function fedBy(graph, id) {
  const fed = new Set([id]);
  for (const source of fed) {
    for (const [key, { inputs }] of Object.entries(graph)) {
      if (Object.values(inputs).some((value) => Array.isArray(value) && value[0] === source)) fed.add(key);
    }
  }
  return [...fed];
}

export function goTo(node) {
  if (app.canvas.graph !== node.graph) app.canvas.setGraph(node.graph);
  app.canvas.selectNode(node);
  app.canvas.centerOnNode(node);
}
