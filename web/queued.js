// Reads a graph as it is queued, where subgraphs are flattened. An input is a value, or a link: [id, slot].
export const TRAIN = "FewStepTrain";

export const isLink = (value) => Array.isArray(value) && value.length === 2 && typeof value[0] === "string";

export const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));

export const titleOf = (graph, id) => graph[id]._meta?.title ?? graph[id].class_type;

export const label = (graph, id) => `"${titleOf(graph, id)}" (node ${id})`;

// What the server says of a kind of node: its inputs, its outputs and whether it is an output node.
export const definition = (node) => LiteGraph.registered_node_types[node.class_type]?.nodeData ?? {};

// These nodes and all that feeds them, the nearest first.
export function upstream(graph, ids) {
  const found = new Set(ids);
  for (const id of found) {
    for (const value of Object.values(graph[id].inputs)) if (isLink(value) && graph[value[0]]) found.add(value[0]);
  }
  return [...found];
}

// A node and all that it feeds.
export const fedBy = (graph, id) => Object.keys(graph).filter((each) => upstream(graph, [each]).includes(id));

// A copy in which primitives are values, and switches with a typed position are wired past.
export function settled(graph) {
  function resolve(value) {
    if (!isLink(value) || !graph[value[0]]) return value;
    const { class_type, inputs } = graph[value[0]];
    if (class_type.startsWith("Primitive") && "value" in inputs) return resolve(inputs.value);
    const position = resolve(inputs.switch);
    return typeof position === "boolean" ? (resolve(inputs[position ? "on_true" : "on_false"]) ?? value) : value;
  }
  return mapValues(graph, (node) => ({ ...node, inputs: mapValues(node.inputs, resolve) }));
}

const shown = (value) => {
  const text = isLink(value) ? "wired" : value === undefined ? "not set" : JSON.stringify(value);
  return text.length > 60 ? `${text.slice(0, 60)}…` : text;
};

// A sentence for each way in which two samplers teach differently. Seeds, latents and the prompt vary in training.
export function changesBetween(before, beforeSampler, now, nowSampler) {
  const changes = [];
  const seen = new Set();
  function compare(old, id, isPrompt) {
    if (seen.has(id)) return;
    seen.add(id);
    if (before[old].class_type !== now[id].class_type) {
      changes.push(`${label(now, id)} is where "${titleOf(before, old)}" was.`);
      return;
    }
    // The positive side goes first, since a negative may be made from it.
    for (const name of new Set(["positive", ...Object.keys(before[old].inputs), ...Object.keys(now[id].inputs)])) {
      const [was, is] = [before[old].inputs[name], now[id].inputs[name]];
      if (/seed$|^(latent_image|noise|batch_size|.*image|pixels|width|height)$/.test(name)) continue;
      if (isLink(was) && isLink(is)) {
        const leadsToPrompt = name === "positive" || (name === "conditioning" && !("negative" in now[id].inputs) && "model" in now[id].inputs);
        compare(was[0], is[0], leadsToPrompt || (isPrompt && !["negative", "clip", "model"].includes(name)));
      } else if (JSON.stringify(was) !== JSON.stringify(is) && !(isPrompt && typeof is === "string" && !name.endsWith("_name"))) {
        changes.push(`In ${label(now, id)}, ${name} was ${shown(was)} and is now ${shown(is)}.`);
      }
    }
  }
  compare(beforeSampler, nowSampler, false);
  return changes;
}
