// Try it now: draws the user's graph as it is and with the newest snapshot, as previews that save no file.
import { api } from "../../scripts/api.js";
import { jobOf } from "./actions.js";
import { element, openDialog, viewURL } from "./common.js";
import { adapterOf } from "./fast.js";
import { passesThatRun, taughtPass } from "./passes.js";
import { TRAIN, definition, fedBy, isLink, settled, upstream } from "./queued.js";
import { speedUp } from "./speed_up.js";

const PREVIEW = "fewstep_preview";
const POLL_MS = 500;
const FRAME_MS = 60;
// More pictures than this from one job are the frames of a video.
const MOST_IN_A_BATCH = 16;

// The last pictures that the taught pass leads to.
function picturesOf(graph, train) {
  const taught = taughtPass(graph, train);
  if (!taught || !passesThatRun(graph).includes(taught)) throw new Error("No sampler that leads to a picture takes this node's teacher.");
  const isPictures = (value) => isLink(value) && definition(graph[value[0]]).output?.[value[1]] === "IMAGE";
  const links = fedBy(graph, taught).flatMap((id) => Object.values(graph[id].inputs).filter(isPictures));
  const drawn = links.map((link) => [link, upstream(graph, [link[0]])]);
  const usable = drawn.filter(([, before]) => before.includes(taught) && !before.some((id) => graph[id].class_type === TRAIN));
  if (!usable.length) throw new Error("This graph decodes no picture. Add VAE Decode and Preview Image.");
  return usable.sort((first, second) => second[1].length - first[1].length)[0][0];
}

async function draw(graph, images, dialog) {
  const output = { ...graph, [PREVIEW]: { class_type: "PreviewImage", inputs: { images } } };
  const { prompt_id: job } = await api.queuePrompt(0, { output }, { partialExecutionTargets: [PREVIEW] });
  while (dialog.open) {
    const record = (await (await api.fetchApi(`/history/${job}`)).json())[job];
    if (record) {
      const failure = record.status.messages.find(([kind]) => kind === "execution_error")?.[1].exception_message;
      const files = record.outputs[PREVIEW]?.images;
      return files ? picture(files.map(viewURL), dialog) : (failure ?? "Nothing was drawn.");
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  return "";
}

function picture(sources, dialog) {
  const image = element("img", { src: sources[0] });
  if (sources.length > MOST_IN_A_BATCH) {
    const timer = setInterval(() => (image.src = sources[Math.floor(Date.now() / FRAME_MS) % sources.length]), FRAME_MS);
    dialog.addEventListener("close", () => clearInterval(timer));
  }
  return image;
}

export async function tryNow(run, node) {
  const { output: graph, train } = await jobOf(run, node);
  const images = picturesOf(settled(graph), train);
  const [teacher, student] = ["Your graph as it is", "With the adapter"].map((label) => element("figure", {}, element("figcaption", {}, label), "Drawing…"));
  const dialog = openDialog(`${run}, on your prompt`, element("div", { className: "figures" }, teacher, student));
  // The teacher goes first: a run that gives way to it saves a snapshot, which the student then has.
  try {
    teacher.lastChild.replaceWith(await draw(graph, images, dialog));
    if (!dialog.open) return;
    const adapter = await adapterOf(run, graph, train, true);
    const { fast, summary, slow } = speedUp(graph, [[train, adapter]]);
    student.firstChild.textContent = `With ${adapter.name}`;
    dialog.lastChild.before(element("p", {}, [summary, ...slow].join("\n")));
    student.lastChild.replaceWith(fast.length ? await draw(graph, images, dialog) : "");
  } catch (error) {
    student.lastChild.replaceWith(error.response ? String(error) : error.message);
  }
}
