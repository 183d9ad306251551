// What the buttons and the menus do. `node` is a run's train node in the open workflow, if it has one.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { allNodes, asOneEdit, ask, goTo, idOf, recordedJob, runName, setValue, tell, trainNodes, widget } from "./common.js";
import { originalPrompt, switchToFast } from "./fast.js";
import { modelChain, taughtPass } from "./passes.js";
import { TRAIN, fedBy, isLink, settled } from "./queued.js";

const GAP = 100;

export const hold = (run, hold) => ask("hold", { run, hold });

// The open workflow with its train node, or else the job that the run last trained with.
export async function jobOf(run, node) {
  const prompt = node && (await originalPrompt());
  if (prompt?.output[idOf(node)]) return { ...prompt, train: idOf(node), isOpen: true };
  const job = await recordedJob(run);
  if (!job) throw new Error(`Open a workflow with a FewStep Train whose output_name is ${run}, and turn that node on.`);
  return { output: job.graph, workflow: { nodes: [], links: [] }, train: job.node_id };
}

export async function resume(run, node) {
  const { output, workflow, train, isOpen } = await jobOf(run, node);
  output[train].inputs.check_only = false;
  await hold(run, null);
  await api.queuePrompt(0, { output, workflow }, { partialExecutionTargets: isOpen ? fedBy(output, train) : [train] });
  if (isOpen) await app.graphToPrompt(); // The panel then names what has changed since the run began.
}

export async function check(run, node) {
  const { output, workflow, train } = await jobOf(run, node);
  output[train].inputs.check_only = true;
  await api.queuePrompt(0, { output, workflow }, { partialExecutionTargets: [train] });
}

export async function saveConfig(run, node) {
  const { output, train } = await jobOf(run, node);
  const place = await ask("config", { graph: output, node: train });
  tell(`Saved as ${place}. In that folder, run train.py on config.yaml.`, "success");
}

// Adds the prompts of the user's saved pictures of this model to those in the box.
export async function gatherPrompts(run, node) {
  const { output, train } = await jobOf(run, node);
  const graph = settled(output);
  const { teacher, model } = graph[train].inputs;
  const loader = isLink(teacher) && (modelChain(graph, taughtPass(graph, train) ?? teacher[0]).at(-1)?.link ?? teacher)[0];
  const names = loader ? Object.values(graph[loader].inputs).filter((value) => typeof value === "string") : [model];
  const files = names.filter((name) => /\.\w+$/.test(name));
  const found = await ask("prompts", { models: files.length ? files : names });
  const typed = widget(node, "prompts").value.split("\n").filter((line) => line.trim());
  const fresh = found.filter((prompt) => !typed.includes(prompt));
  if (fresh.length) asOneEdit(() => setValue(node, "prompts", [...typed, ...fresh].join("\n")));
  tell(found.length ? `Added ${fresh.length} prompts from your saved pictures.` : "No picture in ComfyUI's output folder was made with this model.");
}

function linkInto(node, name) {
  const link = node.graph.getLink(node.inputs.find((input) => input.name === name)?.link);
  return link && [node.graph.getNodeById(link.origin_id) ?? node.graph.inputNode, link.origin_slot];
}

// The link that brings a sampler on the canvas its model, directly or through a guider.
function modelOf(node) {
  const [guider] = linkInto(node, "guider") ?? [];
  return linkInto(guider?.inputs ? guider : node, "model");
}

export const canTeach = (node) => !!node?.inputs && !!node.graph && !node.type.startsWith("FewStep") && !!linkInto(node, "latent_image") && !!modelOf(node);

function addBeside(sampler, values) {
  const { graph } = sampler;
  const node = LiteGraph.createNode(TRAIN);
  const spot = [sampler.pos[0] + sampler.size[0] + GAP, sampler.pos[1]];
  const covers = ({ pos, size }) => [0, 1].every((axis) => spot[axis] < pos[axis] + size[axis] + GAP && pos[axis] < spot[axis] + node.size[axis]);
  while (graph.nodes.some(covers)) spot[1] += GAP;
  node.pos = spot;
  graph.add(node);
  const [source, slot] = modelOf(sampler);
  if (source === graph.inputNode) source.slots[slot].connect(node.inputs[node.findInputSlot("teacher")], node);
  else source.connect(slot, node, node.findInputSlot("teacher"));
  for (const [name, value] of Object.entries({ ...values, sampler: String(sampler.id) })) if (widget(node, name)) setValue(node, name, value);
  node.fewstepLayOut(true);
  goTo(node);
  return node;
}

export async function addTrainNode(sampler) {
  const taken = new Set([...trainNodes().map(([, node]) => runName(node)), ...(await ask("runs")).map((run) => run.name)]);
  let number = 1;
  while (taken.has(`my_adapter ${number}`)) number++;
  asOneEdit(() => addBeside(sampler, { output_name: `my_adapter ${number}`, data: "" }));
}

// The switch lives on a train node, so a run whose node is gone gets a new one, with the inputs that it had.
export async function useInGraph(run, node) {
  if (!node) {
    const job = await recordedJob(run);
    const inputs = job?.graph[job.node_id].inputs ?? { data: "" };
    const samplers = [...allNodes()].map(([, each]) => each).filter(canTeach);
    const sampler = [...app.canvas.selectedItems].find(canTeach) ?? samplers.find(({ id }) => String(id) === inputs.sampler) ?? samplers[0];
    if (!sampler) throw new Error("Open a workflow with a sampler first.");
    node = asOneEdit(() => addBeside(sampler, { ...inputs, output_name: run }));
  }
  await switchToFast(node);
}
