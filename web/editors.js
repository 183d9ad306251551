// Two editors with one interface, so that a trial and the user's own graph get the very same change.
// An input is a value, or a link: [node, slot].
import { setValue, widget } from "./common.js";

const MUTED = 2;
const BYPASSED = 4;
const GAP = 100;

// Edits a graph as it is queued. A node is its id.
export class QueuedEditor {
  constructor(graph) {
    this.graph = graph;
  }

  type = (node) => this.graph[node].class_type;
  get = (node, name) => this.graph[node].inputs[name];
  set = (node, inputs) => Object.assign(this.graph[node].inputs, inputs);
  bypass = (node) => ["model", "clip"].forEach((name, slot) => this.get(node, name) && this.replace(node, this.get(node, name), slot));

  add(class_type, inputs) {
    const node = `fewstep_${Object.keys(this.graph).length}`;
    this.graph[node] = { class_type, inputs };
    return node;
  }

  replace(node, link, slot = 0) {
    for (const { inputs } of Object.values(this.graph)) {
      for (const [name, value] of Object.entries(inputs)) {
        if (Array.isArray(value) && value[0] === node && value[1] === slot) inputs[name] = link;
      }
    }
  }
}

// Edits the graph or subgraph that holds `anchor`, and puts new nodes near that.
export class CanvasEditor {
  constructor(anchor) {
    this.anchor = anchor;
    this.graph = anchor.graph;
  }

  type = (node) => node.type;
  bypass = (node) => (node.mode = BYPASSED);
  mute = (node) => (node.mode = MUTED);

  get(node, name) {
    const link = this.graph.getLink(node.inputs?.find((input) => input.name === name)?.link);
    if (!link) return widget(node, name)?.value;
    return [this.graph.getNodeById(link.origin_id) ?? this.graph.inputNode, link.origin_slot];
  }

  set(node, inputs) {
    for (const [name, value] of Object.entries(inputs)) {
      const slot = node.findInputSlot(name);
      if (!Array.isArray(value)) {
        if (slot >= 0) node.disconnectInput(slot);
        setValue(node, name, value);
      } else if (value[0] === this.graph.inputNode) {
        value[0].slots[value[1]].connect(node.inputs[slot], node);
      } else {
        value[0].connect(value[1], node, slot);
      }
    }
  }

  add(type, inputs) {
    const node = LiteGraph.createNode(type);
    const [width, height] = node.size;
    const spot = [this.anchor.pos[0] + this.anchor.size[0] + GAP, this.anchor.pos[1]];
    const covers = ({ pos, size }) =>
      [width, height].every((side, axis) => spot[axis] < pos[axis] + size[axis] + GAP && pos[axis] < spot[axis] + side);
    while (this.graph.nodes.some(covers)) spot[1] += GAP;
    node.pos = spot;
    this.graph.add(node);
    this.set(node, inputs);
    return node;
  }

  replace(node, [successor, slot]) {
    for (const link of [...(node.outputs[0].links ?? [])].map((id) => this.graph.getLink(id))) {
      const target = this.graph.getNodeById(link.target_id);
      if (target) successor.connect(slot, target, link.target_slot);
      else this.graph.outputNode.slots[link.target_slot].connect(successor.outputs[slot], successor);
    }
    const control = widget(node, "control_after_generate");
    if (control) this.set(successor, { control_after_generate: control.value });
    this.mute(node);
  }
}
