// Draws the drift curves. Names reach the page only as text nodes, never as markup.

const { agents, shown: firstShown, streams } = JSON.parse(document.getElementById("curves").textContent);
const [LEFT, RIGHT, TOP, BOTTOM] = [60, 935, 24, 380];
const COLOURS = ["#d55e00", "#0173b2", "#029e73", "#cc78bc", "#1a1a1a", "#de8f05", "#56b4e9", "#8c564b"];
const DASHES = [["", "solid"], ["7 3", "dashed"], ["2 3", "dotted"], ["9 3 2 3", "double"]];
const SOURCE_COLOUR = "#a0a0a0";
const TOOLTIP_ROWS = 12;

const byId = (id) => document.getElementById(id);
const [chart, tooltip] = [byId("chart"), byId("tooltip")];
const shown = new Set(firstShown);
const styleOrder = [...new Set([...firstShown, ...agents.keys()])];
let drawn;

function styleOf(agent) {
  const place = styleOrder.indexOf(agent);
  const [dashes, border] = DASHES[Math.floor(place / COLOURS.length) % DASHES.length];
  return { colour: COLOURS[place % COLOURS.length], dashes, border };
}

function labelOf({ agent, seeds }, stream) {
  const { label } = agents[agent];
  return seeds < stream.seeds ? `${label} (${seeds} of ${stream.seeds} seeds)` : label;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function swatch({ colour, border }) {
  const node = element("span", "swatch");
  Object.assign(node.style, { borderTopColor: colour, borderTopStyle: border });
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return chart.appendChild(node);
}

// Round values that span low to high.
function ticks(low, high) {
  if (low === high) [low, high] = [low - 1, high + 1];
  const power = 10 ** Math.floor(Math.log10((high - low) / 8));
  const step = power * [1, 2, 5, 10].find((size) => (high - low) / (power * size) <= 8);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

const formatted = (value) => value.toLocaleString("en", { maximumSignificantDigits: 9 });

function drawAxes(stream, yTicks, toX, toY) {
  for (const value of yTicks) {
    shape("line", { x1: LEFT, x2: RIGHT, y1: toY(value), y2: toY(value), stroke: "#eee" });
    shape("text", { x: LEFT - 6, y: toY(value) + 4, "text-anchor": "end" }, formatted(value));
  }
  for (const value of ticks(0, stream.length).filter((value) => value <= stream.length)) {
    shape("text", { x: toX(value), y: BOTTOM + 16, "text-anchor": "middle" }, formatted(value));
  }
  shape("text", { x: (LEFT + RIGHT) / 2, y: BOTTOM + 34, "text-anchor": "middle" }, "Samples seen");
  stream.stretches.forEach(([start, name], index) => {
    const [from, to] = [toX(start), toX(stream.stretches[index + 1]?.[0] ?? stream.length)];
    shape("line", { x1: from, x2: from, y1: TOP, y2: BOTTOM, stroke: "#ccc" });
    const room = Math.floor((to - from) / 6.5);
    const text = name.length <= room ? name : room > 3 ? `${name.slice(0, room - 1)}…` : "";
    shape("text", { x: (from + to) / 2, y: TOP - 8, "text-anchor": "middle" }, text);
  });
}

function draw() {
  const stream = streams[byId("stream").selectedIndex];
  const view = stream.views[byId("view").selectedIndex];
  const lines = view.lines.filter((line) => shown.has(line.agent)).map((line) => ({
    x: stream.x, ...line, ...styleOf(line.agent), label: labelOf(line, stream),
    width: agents[line.agent].yours ? 3 : 1.5,
  }));
  if (view.source) {
    const style = { colour: SOURCE_COLOUR, dashes: "", border: "solid", width: 4 };
    lines.unshift({ x: stream.x, y: view.source, label: "source model", ...style });
  }
  const values = lines.flatMap((line) => line.y);
  const yTicks = values.length ? ticks(Math.min(...values), Math.max(...values)) : ticks(0, 1);
  const toX = (x) => LEFT + (x / stream.length) * (RIGHT - LEFT);
  const toY = (y) => BOTTOM - ((y - yTicks[0]) / (yTicks.at(-1) - yTicks[0])) * (BOTTOM - TOP);
  chart.replaceChildren();
  drawAxes(stream, yTicks, toX, toY);
  for (const line of lines) {
    const points = line.y.map((y, index) => `${toX(line.x[index])},${toY(y)}`);
    line.node = shape("polyline", {
      class: "curve", points: [points[0], ...points].join(" "), "data-name": line.label,
      stroke: line.colour, "stroke-width": line.width, "stroke-dasharray": line.dashes,
      "stroke-linecap": points.length > 1 ? "butt" : "round",
    });
  }
  const cursor = shape("line", { y1: TOP, y2: BOTTOM, stroke: "#555", visibility: "hidden" });
  drawn = { stream, lines, toX, toY, cursor };
  byId("about").textContent = [
    stream.description && `${stream.description}.`,
    `Means over seeds${view.source ? `, in windows of ${formatted(stream.window)} samples` : ""}.`,
    `The shifts are those of seed ${stream.seed}.`,
  ].join(" ");
  for (const [agent, box] of byId("legend").querySelectorAll("input").entries()) {
    box.checked = shown.has(agent);
    box.disabled = !view.lines.some((line) => line.agent === agent);
  }
}

function hover(event) {
  const { stream, lines, toX, toY, cursor } = drawn;
  if (!lines.length) return;
  const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
  const points = lines.map((line) => {
    const gaps = line.x.map((x) => Math.abs(toX(x) - at.x));
    const index = gaps.indexOf(Math.min(...gaps));
    const [x, y] = [line.x[index], line.y[index]];
    return { line, x, y, distance: Math.hypot(gaps[index], toY(y) - at.y) };
  }).sort((a, b) => a.distance - b.distance);
  const [nearest] = points;
  for (const line of lines) line.node.classList.toggle("near", line === nearest.line);
  for (const end of ["x1", "x2"]) cursor.setAttribute(end, toX(nearest.x));
  cursor.setAttribute("visibility", "visible");
  const stretch = stream.stretches.findLast(([start]) => start <= nearest.x);
  const rows = points.slice(0, TOOLTIP_ROWS).sort((a, b) => b.y - a.y).map(({ line, y }) =>
    element("div", line === nearest.line ? "near" : "", swatch(line), `${line.label}: ${formatted(y)}`));
  const heading = `Sample ${formatted(nearest.x)}${stretch ? `, ${stretch[1]}` : ""}`;
  tooltip.replaceChildren(element("div", "", heading), ...rows);
  const share = (100 * at.x) / chart.viewBox.baseVal.width;
  const side = share < 50 ? { left: `${share + 2}%`, right: "" } : { left: "", right: `${102 - share}%` };
  Object.assign(tooltip.style, side);
  tooltip.hidden = false;
}

function leave() {
  tooltip.hidden = true;
  drawn.cursor.setAttribute("visibility", "hidden");
  for (const line of drawn.lines) line.node.classList.remove("near");
}

function chooseStream() {
  const { views } = streams[byId("stream").selectedIndex];
  const kept = views.findIndex((view) => view.name === byId("view").value);
  byId("view").replaceChildren(...views.map((view) => new Option(view.name, view.name)));
  byId("view").selectedIndex = Math.max(kept, 0);
  draw();
}

function show(chosen, visible) {
  for (const agent of chosen) visible ? shown.add(agent) : shown.delete(agent);
  draw();
}

if (streams.length) {
  byId("stream").append(...streams.map((stream) => new Option(stream.name)));
  byId("legend").append(...agents.map(({ label, yours }, agent) => {
    const box = Object.assign(document.createElement("input"), { type: "checkbox" });
    box.addEventListener("change", () => show([agent], box.checked));
    return element("label", yours ? "yours" : "", box, swatch(styleOf(agent)), label);
  }));
  byId("stream").addEventListener("change", chooseStream);
  byId("view").addEventListener("change", draw);
  byId("show-all").addEventListener("click", () => show(agents.keys(), true));
  byId("show-none").addEventListener("click", () => show(agents.keys(), false));
  chart.addEventListener("pointermove", hover);
  chart.addEventListener("pointerleave", leave);
  chooseStream();
}
