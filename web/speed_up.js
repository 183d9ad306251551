// Puts an adapter before a sampler, with the settings that it needs. `editor` is one of editors.js's.
const METHODS = {
  shortcut: { loader: "FewStepShortcutPatch", sampler: "FewStepShortcutSampler", stock: "euler" },
  flash: { loader: "FewStepFlashLoader", sampler: "FewStepFlashSampler", stock: "lcm" },
};

const upstream = (editor, node, name) => (Array.isArray(editor.get(node, name)) ? editor.get(node, name)[0] : undefined);

// The node that takes the sampler's model: its guider, or itself.
export const modelHolder = (editor, sampler) => upstream(editor, sampler, "guider") ?? sampler;

export const isSampler = (editor, node) =>
  !editor.type(node).startsWith("FewStep") &&
  !!upstream(editor, node, "latent_image") &&
  !!upstream(editor, modelHolder(editor, node), "model");

export function speedUp(editor, sampler, { name, method, steps }, stepping) {
  const holder = modelHolder(editor, sampler);
  if (!isSampler(editor, sampler)) throw new Error(`This sampler has no model input. Load ${name} with a FewStep loader.`);
  const has = (input) => editor.get(sampler, input) !== undefined;
  const loader = editor.add(METHODS[method].loader, { model: editor.get(holder, "model"), adapter: name, strength: 1 });
  const model = [loader, 0];
  if (editor.type(sampler) === "KSampler") {
    const kept = ["positive", "latent_image", "seed", "denoise"].map((input) => [input, editor.get(sampler, input)]);
    editor.replace(sampler, [editor.add(METHODS[method].sampler, { ...Object.fromEntries(kept), model, steps }), 0]);
  } else if (has("sigmas")) {
    const denoise = editor.get(upstream(editor, sampler, "sigmas"), "denoise") ?? 1;
    const custom = editor.add("FewStepCustomSampler", { model, steps, denoise });
    const conditioning = ["positive", "conditioning", "cond1"].map((input) => editor.get(holder, input)).find(Boolean);
    const guidance = has("guider") ? { guider: [editor.add("BasicGuider", { model, conditioning }), 0] } : { model, cfg: 1 };
    editor.set(sampler, { sampler: [custom, 0], sigmas: [custom, 1], ...guidance });
  } else {
    const settings = { model, cfg: 1, sampler_name: METHODS[method].stock, ...stepping };
    editor.set(sampler, Object.fromEntries(Object.entries(settings).filter(([input]) => has(input))));
  }
  return loader;
}

// A queued node's input, through primitives and switches.
function valueOf(queued, node, name) {
  const source = upstream(queued, node, name);
  if (!source) return queued.get(node, name);
  if (queued.get(source, "switch") === undefined) return valueOf(queued, source, "value");
  return valueOf(queued, source, valueOf(queued, source, "switch") ? "on_true" : "on_false");
}

// The step settings of a queued sampler. Steps 10 to 20 of 20, in two steps, are steps 2 to 4 of 4.
export function stepSettings(queued, sampler, count) {
  if (queued.get(sampler, "start_at_step") === undefined) return { steps: count };
  const [steps, start, end] = ["steps", "start_at_step", "end_at_step"].map((name) => {
    const value = valueOf(queued, sampler, name);
    if (typeof value !== "number") throw new Error(`The sampler's ${name} is computed. Type it into the sampler.`);
    return value;
  });
  const total = Math.round((count * steps) / (Math.min(end, steps) - start));
  const first = Math.round((start * total) / steps);
  return { steps: total, start_at_step: first, end_at_step: first + count };
}
