// What the train node's buttons and the menus do.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ask, element, fedBy, goTo, idOf, nodeWithId, openDialog, reportLink, tell, viewURL, widget } from "./common.js";
import { TRAIN, allNodes } from "./common.js";
import { CanvasEditor, QueuedEditor } from "./editors.js";
import { modelHolder, speedUp, stepSettings } from "./speed_up.js";

export const runName = (node) => widget(node, "output_name").value;

export const hold = (node, hold) => ask("hold", { run: runName(node), hold });

async function queuedGraph(node) {
  const queued = await app.graphToPrompt();
  if (!queued.output[idOf(node)]) throw new Error("FewStep Train is muted or bypassed. Turn it on first.");
  return queued;
}

export async function resume(node) {
  const queued = await queuedGraph(node);
  await hold(node, null);
  await api.queuePrompt(0, queued, { partialExecutionTargets: fedBy(queued.output, idOf(node)) });
}

export async function saveConfig(node) {
  const place = await ask("config", { graph: (await queuedGraph(node)).output, node: idOf(node) });
  tell(`Saved as ${place}. In that folder, run train.py on config.yaml.`, "success");
}

// The run's newest adapter, with the id of the sampler that it learnt from and of the nodes that it replaces.
const adapterOf = (node, graph) => ask("adapter", { run: runName(node), graph, node: idOf(node) });

const noSampler = ({ name }) => new Error(`No sampler is wired beside this node. Choose ${name} in a FewStep loader.`);

export async function tryNow(node) {
  const [id, graph] = [idOf(node), (await queuedGraph(node)).output];
  const adapter = await adapterOf(node, graph);
  const { sampler } = adapter;
  const fed = fedBy(graph, sampler ?? id);
  new QueuedEditor(graph).replace(id, adapter.name);
  // What still waits for a train node would start it.
  const trainers = Object.keys(graph).filter((each) => graph[each].class_type === TRAIN);
  const waiting = trainers.flatMap((each) => fedBy(graph, each));
  const targets = fed.filter((each) => !waiting.includes(each));
  if (!targets.length) throw noSampler(adapter);
  const student = structuredClone(graph);
  if (sampler) {
    const editor = new QueuedEditor(student);
    speedUp(editor, sampler, adapter, stepSettings(editor, sampler, adapter.steps));
    adapter.without.forEach(editor.bypass);
  }
  const figures = element("div", { className: "figures" });
  const dialog = openDialog("The newest snapshot, on your prompt", figures);
  const trials = [[student, `With ${adapter.name}`], ...(sampler ? [[graph, "Your graph as it is"]] : [])];
  const drawn = [];
  for (const [output, label] of trials) {
    const figure = element("figure", {}, element("figcaption", {}, label), "Drawing…");
    figures.prepend(figure);
    const job = await api.queuePrompt(0, { output }, { partialExecutionTargets: targets });
    drawn.push(resultOf(job.prompt_id, dialog).then((result) => figure.lastChild.replaceWith(result)));
  }
  await Promise.all(drawn);
}

async function resultOf(job, dialog) {
  while (dialog.open) {
    const record = (await (await api.fetchApi(`/history/${job}`)).json())[job];
    if (record) {
      const [file] = Object.values(record.outputs).flatMap((output) => output.images ?? output.gifs ?? []);
      const failure = record.status.messages.find(([kind]) => kind === "execution_error")?.[1].exception_message;
      if (!file) return failure ?? "Nothing was drawn.";
      const src = viewURL({ filename: file.filename, subfolder: file.subfolder, type: file.type });
      return /\.(mp4|webm)$/.test(file.filename) ? element("video", { src, controls: true, loop: true }) : element("img", { src });
    }
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
  return "";
}

// One step of the workflow's undo history.
function editCanvas(anchor, edit) {
  app.canvas.emitBeforeChange();
  try {
    goTo(edit(new CanvasEditor(anchor)));
  } finally {
    app.canvas.emitAfterChange();
  }
}

export async function useInGraph(node) {
  const graph = (await queuedGraph(node)).output;
  const adapter = await adapterOf(node, graph);
  if (!adapter.sampler) throw noSampler(adapter);
  const sampler = nodeWithId(adapter.sampler);
  const stepping = stepSettings(new QueuedEditor(graph), adapter.sampler, adapter.steps);
  await app.refreshComboInNodes();
  editCanvas(sampler, (editor) => {
    const loader = speedUp(editor, sampler, adapter, stepping);
    adapter.without.map(nodeWithId).forEach(editor.bypass);
    editor.mute(node);
    return loader;
  });
  tell(`Your graph now takes ${adapter.steps} steps with ${adapter.name}. FewStep Train is muted.`, "success");
}

export async function addTrainNode(sampler) {
  const others = [...allNodes()].filter(([, node]) => node.type === TRAIN).map(([, node]) => runName(node));
  const taken = new Set([...others, ...(await ask("runs")).map((run) => run.name)]);
  let number = 1;
  while (taken.has(`my_adapter ${number}`)) number++;
  editCanvas(sampler, (editor) =>
    editor.add(TRAIN, {
      teacher: editor.get(modelHolder(editor, sampler), "model"),
      sampler: String(sampler.id),
      output_name: `my_adapter ${number}`,
      data: "",
    }),
  );
}

export async function listRuns() {
  const rows = (await ask("runs")).map((run) => {
    const cells = [run.name, run.verdict ?? run.headline, run.has_report ? reportLink(run.name) : ""];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  });
  openDialog("Runs in output/fewstep", rows.length ? element("table", {}, ...rows) : element("p", {}, "None yet."));
}
