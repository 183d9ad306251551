// The Fast / Original switch. Its position and its adapter are a property of the train node, so they are saved with the
// workflow and undo in one step. The graph is rewritten as it is queued.
import { app } from "../../scripts/app.js";
import { asOneEdit, ask, askRun, idOf, recordedJob, runName, trainNodes } from "./common.js";
import { taughtPass } from "./passes.js";
import { TRAIN, fedBy, isLink, settled } from "./queued.js";
import { speedUp, stretchOf } from "./speed_up.js";

const PROPERTY = "fewstep_fast";
let original;

// The graph as Original would queue it.
export const originalPrompt = () => original.call(app);

// The adapter that a train node draws with, or undefined under Original.
export const fastAdapter = (node) => node.properties[PROPERTY];

// Asks for a run's adapter, and adds the stretch of the steps that it learnt.
export async function adapterOf(run, graph, train, newest = false) {
  const [{ result }, adapter, job] = await Promise.all([askRun(run), ask("adapter", { run, newest }), recordedJob(run)]);
  if (!taughtPass(settled(graph), train)) {
    throw new Error(`No sampler takes this node's teacher. Wire your sampler's model into teacher, or choose ${adapter.name} in a FewStep loader.`);
  }
  const hasOwn = job && taughtPass(settled(job.graph), job.node_id);
  const [taught, id] = hasOwn ? [settled(job.graph), job.node_id] : [settled(graph), train];
  return { ...adapter, run, result, stretch: stretchOf(taught, taughtPass(taught, id)), inputs: typedInputs(taught[id]) };
}

// A digest, since a workflow must not keep prompts that the user has since removed.
function typedInputs({ inputs }) {
  const typed = Object.entries(inputs).filter(([name, value]) => name !== "sampler" && value && !isLink(value));
  return [...JSON.stringify(typed.sort())].reduce((digest, letter) => (digest * 31 + letter.codePointAt(0)) % 2 ** 40, 0);
}

// With two train nodes on one sampler, the switch belongs to the one that was pressed.
export async function switchToFast(pressed, { alone = false } = {}) {
  const { output: graph } = await originalPrompt();
  if (!graph[idOf(pressed)]) throw new Error("FewStep Train is muted or bypassed. Turn it on first.");
  const plain = settled(graph);
  const latest = async (node) => withChosenSteps(node, await adapterOf(runName(node), graph, idOf(node)));
  const chosen = new Map([[pressed, await latest(pressed)]]);
  for (const [id, node] of trainNodes().filter(([id, node]) => !alone && node !== pressed && graph[id])) {
    const isTaken = [...chosen].some(([other, adapter]) => adapter && taughtPass(plain, idOf(other)) === taughtPass(plain, id));
    // A node with no adapter yet leaves its pass slow, which the summary says.
    chosen.set(node, isTaken ? undefined : await latest(node).catch(() => fastAdapter(node)));
  }
  const adapters = [...chosen].filter(([, adapter]) => adapter).map(([node, adapter]) => [idOf(node), adapter]);
  const { fast, summary, slow } = speedUp(graph, adapters);
  if (!fast.length) throw new Error([summary, ...slow].join("\n"));
  asOneEdit(() => chosen.forEach((adapter, node) => setAdapter(node, adapter)));
  await app.graphToPrompt();
}

// Under Fast, draws with another of the step counts that the adapter was trained for.
export async function setFastSteps(node, steps) {
  asOneEdit(() => setAdapter(node, { ...fastAdapter(node), steps }));
  await app.graphToPrompt();
}

// A newer adapter of the same run keeps the step count that the user chose.
function withChosenSteps(node, adapter) {
  const { run, steps } = fastAdapter(node) ?? {};
  return run === adapter.run && adapter.counts.includes(steps) ? { ...adapter, steps } : adapter;
}

export function switchToOriginal() {
  asOneEdit(() => trainNodes().forEach(([, node]) => setAdapter(node, undefined)));
}

function setAdapter(node, adapter) {
  if (adapter) node.properties[PROPERTY] = adapter;
  else delete node.properties[PROPERTY];
}

// `panelOf(node)` is told of each graph that is queued, and of what Fast made of it.
export function rewriteQueuedGraphs(panelOf) {
  original = app.graphToPrompt;
  app.graphToPrompt = async function (...values) {
    const prompt = await original.apply(this, values);
    const graph = prompt.output;
    const nodes = trainNodes().filter(([id]) => graph[id]?.class_type === TRAIN);
    const fast = nodes.filter(([, node]) => fastAdapter(node));
    const plain = nodes.length ? settled(graph) : graph;
    const report = fast.length ? speedUp(graph, fast.map(([id, node]) => [id, fastAdapter(node)])) : undefined;
    for (const [id, node] of nodes) panelOf(node).noteQueued(plain, id, report);
    // With nothing new to train, the node is left out. A workflow that is shared with its adapter then starts no run.
    for (const [id, node] of fast) {
      const isDone = ["new", "finished"].includes(panelOf(node).run.state ?? "new") && typedInputs(plain[id]) === fastAdapter(node).inputs;
      if (isDone && fedBy(graph, id).length === 1) delete graph[id];
    }
    return prompt;
  };
}
