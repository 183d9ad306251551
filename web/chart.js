// Draws the held-out distance from the teacher's picture, with its error, against the time trained. A large dot ends a round.
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [220, 110, 30, 8, 18, 14];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function chart(rounds) {
  const points = rounds.filter(({ seconds, distance }) => Number.isFinite(seconds) && Number.isFinite(distance));
  if (!points.length) return undefined;
  const longest = Math.max(...points.map(({ seconds }) => seconds)) || 1;
  const highest = Math.max(...points.map(({ distance, error }) => distance + (error ?? 0))) || 1;
  const x = (seconds) => LEFT + ((WIDTH - LEFT - RIGHT) * seconds) / longest;
  const y = (distance) => HEIGHT - BOTTOM - ((HEIGHT - TOP - BOTTOM) * Math.max(0, distance)) / highest;
  const text = (left, top, anchor, words) => shape("text", { x: left, y: top, "text-anchor": anchor }, words);
  const marks = points.flatMap(({ step, seconds, distance, error, ends_round }) => [
    shape("path", { class: "curve", d: `M${x(seconds)},${y(distance - (error ?? 0))}V${y(distance + (error ?? 0))}` }),
    shape("circle", { cx: x(seconds), cy: y(distance), r: ends_round ? 4 : 1.5 }, shape("title", {}, `${distance.toFixed(3)} at step ${step}, after ${duration(seconds)}`)),
  ]);
  const title = "Distance from the teacher: lower is better";
  return shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    text(0, 9, "start", title),
    shape("path", { class: "axis", d: `M${LEFT},${TOP}V${y(0)}H${x(longest)}` }),
    text(LEFT - 4, TOP + 4, "end", highest.toPrecision(2)),
    text(LEFT - 4, y(0), "end", "0"),
    text(x(longest), HEIGHT - 2, "end", duration(longest)),
    shape("polyline", { class: "curve", points: points.map(({ seconds, distance }) => `${x(seconds)},${y(distance)}`).join(" ") }),
    ...marks,
  );
}
