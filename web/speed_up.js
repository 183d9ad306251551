// Rewrites a queued graph so that every pass that an adapter can serve uses it. The canvas is never touched.
import { callsOf, carrierOf, isPass, modelChain, passesThatRun, settingsOf, taughtPass } from "./passes.js";
import { definition, isLink, label, mapValues, settled, titleOf } from "./queued.js";

const METHODS = {
  shortcut: { loader: "FewStepShortcutPatch", sampler: "euler" },
  flash: { loader: "FewStepFlashLoader", sampler: "lcm" },
};
const ADDED = "fewstep_";

const gcd = (first, second) => (second ? gcd(second, first % second) : first);

// The stretch of the schedule that a pass takes, as shares of its steps. An adapter keeps that of its teacher.
export function stretchOf(graph, id) {
  const { steps, start, end, denoise, scheduler, listed } = settingsOf(graph, id);
  return steps ? { from: start / steps, to: end / steps, denoise, scheduler } : { scheduler, listed };
}

const noiseOf = ({ from, denoise }) => (1 - from) * denoise;

// Whether a node of another pack takes ComfyUI's own samplers and schedulers by name.
function takesStockSettings(node) {
  const { required, optional } = definition(node).input ?? {};
  const offers = (name, choice) => {
    const [type, details] = { ...required, ...optional }[name] ?? [];
    return (Array.isArray(type) ? type : (details?.options ?? [])).includes(choice);
  };
  return "cfg" in node.inputs && "steps" in node.inputs && offers("sampler_name", "euler") && offers("sampler_name", "lcm") && offers("scheduler", "simple");
}

class Rewrite {
  constructor(graph) {
    this.graph = graph;
    this.plain = settled(graph);
    this.added = new Map();
  }

  // Equal nodes are added once. nodes/train/job.py reads `fewstep_original` to give the trainer the graph as it was.
  add(class_type, inputs) {
    const key = JSON.stringify([class_type, inputs]);
    if (!this.added.has(key)) this.added.set(key, `${ADDED}${this.added.size}`);
    this.graph[this.added.get(key)] = { class_type, inputs, _meta: { title: class_type, fewstep_original: null } };
    return this.added.get(key);
  }

  replace(id, class_type, inputs) {
    const { _meta } = this.graph[id];
    this.graph[id] = { class_type, inputs, _meta: { fewstep_original: this.graph[id], ..._meta } };
  }

  // The passes that hand a half-finished latent to each other, and so must agree on its noise.
  sharers(id, passes) {
    const goesOnFrom = (next, last) => this.plain[next].inputs.latent_image?.[0] === last && !settingsOf(this.plain, next).addsNoise;
    const found = new Set([id]);
    for (const each of found) passes.filter((other) => goesOnFrom(each, other) || goesOnFrom(other, each)).forEach((other) => found.add(other));
    return [...found];
  }
}

// One adapter's part in a rewrite.
class Student {
  constructor(rewrite, train, adapter) {
    Object.assign(this, { rewrite, adapter, plain: rewrite.plain, method: METHODS[adapter.method] });
    this.taught = taughtPass(this.plain, train);
    this.stripped = new Map();
    this.signatures = new Map();
    this.kinds = new Map();
  }

  isLeftOut = (name) => this.adapter.without.some((each) => [name, name.split(/[\\/]/).at(-1)].includes(each));

  // Past a node that the adapter has learnt, or that its teacher skipped.
  past([id, slot]) {
    const { class_type, inputs } = this.plain[id];
    const next = inputs[["model", "clip"][slot]];
    const names = [id, class_type, titleOf(this.plain, id), String(inputs.lora_name)];
    return isLink(next) && names.some(this.isLeftOut) ? this.past(next) : [id, slot];
  }

  // The same without those nodes. What follows them is copied, since a slow pass still needs them.
  strip = (value) => {
    if (typeof value?.lora === "string" && this.isLeftOut(value.lora)) return { ...value, on: false };
    if (!isLink(value)) return value;
    const [id, slot] = this.past(value);
    if (!this.stripped.has(id)) {
      const node = this.plain[id];
      const inputs = isPass(node) ? node.inputs : mapValues(node.inputs, this.strip);
      this.stripped.set(id, JSON.stringify(inputs) === JSON.stringify(node.inputs) ? id : this.rewrite.add(node.class_type, inputs));
    }
    return [this.stripped.get(id), slot];
  };

  // Equal for two links that carry the same model, even from two loaders of one file.
  signature = (value) => {
    if (!isLink(value)) return value;
    const [id, slot] = this.past(value);
    if (!this.signatures.has(id)) {
      const kind = JSON.stringify([this.plain[id].class_type, mapValues(this.plain[id].inputs, this.signature)]);
      if (!this.kinds.has(kind)) this.kinds.set(kind, this.kinds.size);
      this.signatures.set(id, this.kinds.get(kind));
    }
    return `${this.signatures.get(id)}/${slot}`;
  };

  models = (id) => modelChain(this.plain, id).filter(({ name }) => name === "model").map(({ link }) => this.signature(link));

  // How many patches a pass adds to the teacher's model, or -1 if it samples another model.
  distance = (id) => (this.taught ? this.models(id).indexOf(this.models(this.taught)[0]) : -1);

  // The inputs that put the adapter into a node's model, through copies of any bundles.
  withAdapter(id) {
    const name = carrierOf(this.plain[id]);
    const link = this.plain[id].inputs[name];
    if (name === "model") return { model: [this.rewrite.add(this.method.loader, { model: this.strip(link), adapter: this.adapter.name, strength: 1 }), 0] };
    const bundle = this.plain[link[0]];
    return { [name]: [this.rewrite.add(bundle.class_type, { ...bundle.inputs, ...this.withAdapter(link[0]) }), link[1]] };
  }

  // Makes a pass fast and returns its model calls, or else returns why it stays slow.
  serve(id, passes) {
    const { adapter, plain } = this;
    const [stretch, { steps, addsNoise }] = [stretchOf(plain, id), settingsOf(plain, id)];
    if (this.distance(id) > 0 && callsOf(plain, id).count <= 2 * adapter.steps) return "takes few steps already, on a model with more patches";
    const isAsTaught = JSON.stringify(stretch) === JSON.stringify(adapter.stretch);
    if (!steps && !isAsTaught) return "has steps or sigmas that the graph computes";
    const endsAlone = stretch.to === 1 && (addsNoise || !stretch.from);
    const isWhole = adapter.stretch.to === 1 && noiseOf(adapter.stretch) === 1;
    if (!isAsTaught && !isWhole && !(endsAlone && adapter.stretch.to === 1 && noiseOf(stretch) <= noiseOf(adapter.stretch))) {
      return "takes a stretch of the steps that the adapter has not learnt";
    }
    // FewStep Custom Sampler keeps within what the adapter has learnt, so denoise 1 is all of that. Any other
    // pass keeps its scheduler where it can, since that decides how much noise its denoise stands for.
    const keepsScheduler = !isAsTaught && stretch.denoise < 1 && takesStockSettings(plain[id]);
    if ((isAsTaught || endsAlone) && !keepsScheduler && this.useOwnSampler(id, isAsTaught ? 1 : noiseOf(stretch))) return adapter.steps;
    if (!steps || !takesStockSettings(plain[id])) return "has samplers or sigmas of its own, which the adapter cannot use";
    return this.useStockSampler(id, passes, isWhole);
  }

  useOwnSampler(id, denoise) {
    const { rewrite, plain } = this;
    const { class_type, inputs } = plain[id];
    const isKSampler = ["KSampler", "KSamplerAdvanced"].includes(class_type);
    const holder = isLink(inputs.guider) ? inputs.guider[0] : id;
    const given = plain[holder].inputs;
    const positive = given.positive ?? given.conditioning ?? given.cond1;
    if (!(isKSampler || (isLink(inputs.sigmas) && isLink(inputs.sampler))) || !positive || !isLink(given.model)) return false;
    const { model } = this.withAdapter(holder);
    const custom = rewrite.add("FewStepCustomSampler", { model, steps: this.adapter.steps, denoise });
    const guidance = { model, cfg: 1, positive: this.strip(positive), negative: this.strip(given.negative ?? positive) };
    const changes = { sampler: [custom, 0], sigmas: [custom, 1], ...(holder === id ? guidance : { guider: [rewrite.add("CFGGuider", guidance), 0] }) };
    const { latent_image, seed, noise_seed = seed } = inputs;
    const kept = isKSampler ? { latent_image, noise_seed, add_noise: settingsOf(plain, id).addsNoise } : inputs;
    rewrite.replace(id, isKSampler ? "SamplerCustom" : class_type, { ...kept, ...changes });
    return true;
  }

  // A share of a sampling keeps its bounds: steps 10 to 20 of 20 become steps 2 to 4 of 4.
  useStockSampler(id, passes, isWhole) {
    const { rewrite, plain } = this;
    const { class_type, inputs } = plain[id];
    const { steps, start, end, scheduler } = settingsOf(plain, id);
    let [stepping, calls] = [{ steps: this.adapter.steps }, this.adapter.steps];
    if (start || end < steps) {
      const sharers = rewrite.sharers(id, passes);
      if (scheduler !== "simple" && !(isWhole && sharers.every((each) => takesStockSettings(plain[each])))) return "shares its steps with a pass whose scheduler cannot change";
      const unit = steps / gcd(gcd(steps, start), end);
      const total = unit * Math.ceil((isWhole ? calls : (calls * steps) / (end - start)) / unit);
      stepping = { steps: total, start_at_step: (start * total) / steps, end_at_step: (end * total) / steps, scheduler: "simple" };
      calls = stepping.end_at_step - stepping.start_at_step;
      for (const other of sharers.filter((each) => rewrite.graph[each].inputs.scheduler !== "simple" && scheduler !== "simple")) {
        rewrite.replace(other, rewrite.graph[other].class_type, { ...rewrite.graph[other].inputs, scheduler: "simple" });
      }
    } else if ("end_at_step" in inputs) {
      stepping.end_at_step = calls;
    }
    const prompts = Object.fromEntries(["positive", "negative"].filter((name) => name in inputs).map((name) => [name, this.strip(inputs[name])]));
    const settings = { cfg: 1, sampler_name: this.method.sampler };
    rewrite.replace(id, class_type, { ...inputs, ...prompts, ...this.withAdapter(id), ...settings, ...stepping });
    return calls;
  }
}

// `adapters` maps the ids of train nodes to their adapters. Returns the ids of the fast passes, and lines for the user.
export function speedUp(graph, adapters) {
  const rewrite = new Rewrite(graph);
  const { plain } = rewrite;
  const students = [...adapters].map(([train, adapter]) => new Student(rewrite, train, adapter));
  const passes = passesThatRun(plain);
  const [fast, slow] = [[], []];
  let [before, after, isExact] = [0, 0, true];
  for (const id of passes) {
    let outcome = "samples another model, or other LoRAs";
    const able = students.filter((student) => student.distance(id) >= 0);
    for (const student of able.sort((first, second) => (second.taught === id) - (first.taught === id))) {
      if (typeof (outcome = student.serve(id, passes)) === "number") break;
    }
    const calls = callsOf(plain, id);
    const hasLearntPatches = modelChain(plain, id).some(({ link }) => able.some((student) => student.past(link)[0] !== link[0]));
    isExact &&= calls.isExact && calls.count !== undefined && !hasLearntPatches;
    before += calls.count ?? 0;
    after += typeof outcome === "number" ? outcome : (calls.count ?? 0);
    if (typeof outcome === "number") fast.push(id);
    else slow.push(`${label(plain, id)} stays slow: it ${outcome}.`);
  }
  const isCounted = passes.every((id) => callsOf(plain, id).count !== undefined);
  let summary = `${isExact ? "" : "About "}${after} model calls in place of ${before}.`;
  if (!isCounted) summary = `${fast.length} of ${passes.length} passes are fast. The graph computes its steps, so its calls are not counted.`;
  if (!fast.length) summary = "No pass of this graph can use the adapter.";
  return { fast, summary, slow };
}
