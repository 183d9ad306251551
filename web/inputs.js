// Which of the train node's inputs show. Hidden ones keep their values and their places in a saved workflow.
import { app } from "../../scripts/app.js";
import { asOneEdit, widget } from "./common.js";

const BASIC = ["output_name", "prompts", "hours", "status"];
const WIDGET_GAP = 4;
const ROOM_FOR_PROMPTS = 100;
const MORE = "fewstep_more";
const ENCODERS = ["text_encoder", "text_encoder_2", "text_encoder_3"];

const isWired = (node, name) => node.inputs.find((input) => input.name === name)?.link != null;

export const showsMore = (node) => !!node.properties[MORE];

export function toggleMore(node) {
  asOneEdit(() => {
    node.properties[MORE] = !showsMore(node);
    node.fewstepLayOut(true);
  });
}

function isShown(node, { name, value, options }, unset) {
  if (BASIC.includes(name) || isWired(node, name)) return true;
  const hasTeacher = isWired(node, "teacher");
  // ComfyUI refuses a file that is gone even where it is not used, so that one must stay in reach.
  if (name === "model") return !hasTeacher || (Array.isArray(options.values) && !options.values.includes(value));
  const isSet = value !== unset && value !== "";
  const comesFromGraph = [...ENCODERS, "vae"].includes(name) || (["task", "control"].includes(name) && widget(node, "sampler").value);
  if (hasTeacher && comesFromGraph) return isSet;
  // The sampler's menu fills in `sampler`, so it is no choice of the user's.
  return showsMore(node) || (isSet && name !== "sampler");
}

// A sentence for each input that is filled in, and that another replaces.
export function idleInputs(node) {
  const value = (name) => String(widget(node, name).value).trim();
  const replaced = [["data", value("prompts") && !["", "demo"].includes(value("data")), "prompts is filled in"]];
  for (const name of [...ENCODERS, "vae"]) {
    const socket = name === "vae" ? "teacher_vae" : "teacher_clip";
    replaced.push([name, isWired(node, socket) && value(name) !== "none", `${socket} is wired`]);
  }
  return replaced.filter(([, applies]) => applies).map(([name, , reason]) => `${name} is not used, because ${reason}.`);
}

// Gives a new node `fewstepLayOut(fits)`, which hides and shows its inputs, and with `fits` also takes up the slack.
export function addLayOut(node) {
  const unset = new Map(node.widgets.map(({ name, value }) => [name, value]));
  node.fewstepLayOut = (fits = false) => {
    const changed = node.widgets.filter((each) => !!each.hidden === isShown(node, each, unset.get(each.name)));
    for (const each of changed) {
      each.hidden = each.options.hidden = !each.hidden;
      // The front end of ComfyUI v0.3.75 leaves room for a hidden widget, unless that has no height.
      if (each.hidden) each.computeSize = () => [0, -WIDGET_GAP];
      else delete each.computeSize;
    }
    if (!changed.length && !fits) return;
    const [width, height] = node.computeSize();
    node.setSize([Math.max(width, node.size[0]), fits ? height + ROOM_FOR_PROMPTS : Math.max(height, node.size[1])]);
    node.setDirtyCanvas(true, true);
    // Nodes 2.0 draws a copy of the widgets, which it takes when it hears that the node was added.
    if (LiteGraph.vueNodesMode && !app.configuringGraph) node.graph?.onNodeAdded?.(node);
  };
}
