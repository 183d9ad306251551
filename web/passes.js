// Finds the passes of a settled graph, which are the nodes that sample, and says what each one does.
import { TRAIN, definition, isLink, titleOf, upstream } from "./queued.js";

// The inputs through which a model travels, alone or in a bundle.
const CARRIERS = ["model", "guider", "basic_pipe", "detailer_pipe", "pipe", "context", "base_ctx", "sdxl_tuple"];
// Model calls in each step, for the stock samplers that make more than one.
const CALLS_A_STEP = [
  [/^(heunpp2|seeds_3)$/, 3],
  [/^(heun|exp_heun_2.*|dpm_2.*|dpmpp_2s.*|dpmpp_sde.*|seeds_2|sa_solver_pece)$/, 2],
];
const STOCK_PASSES = ["KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced"];

export const carrierOf = (node) => CARRIERS.find((name) => isLink(node.inputs[name]));

// Each link on the way from a node back to its model's loader, with the name of the input that it enters.
export function modelChain(graph, id) {
  const name = carrierOf(graph[id]);
  if (!name) return [];
  const link = graph[id].inputs[name];
  return [{ name, link }, ...modelChain(graph, link[0])];
}

export function isPass(node) {
  const draws = definition(node).output?.some((type) => ["LATENT", "IMAGE", "SEGS"].includes(type));
  return !!draws && !!carrierOf(node) && ("steps" in node.inputs || "sigmas" in node.inputs) && !node.class_type.startsWith("FewStep");
}

const hasAdapter = (graph, id) => modelChain(graph, id).some(({ link }) => graph[link[0]].class_type.match(/^FewStep/) && "adapter" in graph[link[0]].inputs);

// In the order in which they run. Those that the user gave an adapter by hand are left out.
export function passesOf(graph, ids = Object.keys(graph)) {
  const passes = ids.filter((id) => isPass(graph[id]) && !hasAdapter(graph, id));
  const depth = new Map(passes.map((id) => [id, upstream(graph, [id]).length]));
  return passes.sort((first, second) => depth.get(first) - depth.get(second));
}

export function passesThatRun(graph) {
  const outputs = Object.keys(graph).filter((id) => definition(graph[id]).output_node && graph[id].class_type !== TRAIN);
  return passesOf(graph, upstream(graph, outputs));
}

// The pass that a train node names, or else the first that samples its teacher.
export function taughtPass(graph, train) {
  const { teacher, sampler } = graph[train].inputs;
  if (!isLink(teacher)) return undefined;
  const typed = String(sampler ?? "").trim();
  const passes = passesOf(graph).filter((id) => modelChain(graph, id).some(({ link }) => link[0] === teacher[0]));
  const isNamed = (id) => id === typed || id.endsWith(`:${typed}`) || titleOf(graph, id).toLowerCase() === typed.toLowerCase();
  return passes.find(isNamed) ?? passes[0];
}

// A pass's settings, wherever they are typed. It takes steps `start` to `end` of `steps`, which is undefined if the
// graph computes it.
export function settingsOf(graph, id) {
  const own = graph[id].inputs;
  const source = (inputs, name) => (isLink(inputs[name]) ? graph[inputs[name][0]] : { inputs: {} });
  const sigmas = source(own, "sigmas");
  const isSplit = sigmas.class_type === "SplitSigmas";
  const scheduler = isSplit ? source(sigmas.inputs, "sigmas") : sigmas;
  const all = { ...source(own, "guider").inputs, ...source(own, "sampler").inputs, ...scheduler.inputs, ...own };
  if (isSplit) all[own.sigmas[1] ? "start_at_step" : "end_at_step"] = sigmas.inputs.step;
  const { steps, start_at_step: start = 0, end_at_step: end = steps, denoise = 1 } = all;
  const listed = scheduler.inputs.sigmas;
  const isKnown = [steps, start, end, denoise].every((value) => typeof value === "number") && listed === undefined;
  return {
    steps: isKnown ? steps : undefined,
    taken: isKnown ? Math.max(0, Math.min(end, steps) - start) : typeof listed === "string" ? listed.split(",").length - 1 : undefined,
    start,
    end: all.return_with_leftover_noise === "disable" ? steps : Math.min(end, steps),
    denoise,
    scheduler: all.scheduler ?? scheduler.class_type,
    listed: typeof listed === "string" ? listed : undefined,
    addsNoise: ![false, "disable"].includes(all.add_noise) && source(own, "noise").class_type !== "DisableNoise",
    cfg: all.cfg ?? all.cfg_conds ?? 1,
    sampler: all.sampler_name,
  };
}

// One call is the model on one prompt, so a step at a cfg above 1 makes two. Patches such as PAG add calls unseen.
export function callsOf(graph, id) {
  const { steps, end, taken, cfg, sampler } = settingsOf(graph, id);
  const each = CALLS_A_STEP.find(([names]) => names.test(sampler))?.[1] ?? 1;
  const prompts = cfg !== 1 || /cfg_pp$/.test(sampler) ? 2 : 1;
  const isExact = STOCK_PASSES.includes(graph[id].class_type) && each === 1 && typeof cfg === "number" && /^(?!dpm_(fast|adaptive))/.test(sampler) && typeof sampler === "string";
  // The step that ends at no noise makes one call.
  return { count: taken && (each * taken - (end < steps ? 0 : each - 1)) * prompts, isExact };
}
