// The activations and their derivatives, as the server computes them.
import { $, format, html } from "./dom.js";
import { findPeak, grid } from "./peaks.js";
import { Plot } from "./plot.js";
import { remember, updater } from "./section.js";

const HUES = [25, 355, 60, 300, 95, 225, 262, 330, 155, 190, 122];
const PRESETS = {
  "The usual three": { names: ["relu", "gelu", "silu"], from: -5, to: 3, at: -1 },
  "ReLU's corner": { names: ["relu", "leaky_relu"], from: -2, to: 2, at: 0 },
  "SiLU's dip": { names: ["silu"], from: -7, to: 1, at: -1.28 },
  "Sigmoid's slope": { names: ["sigmoid"], from: -8, to: 8, at: 0 },
  "The two GELUs": { names: ["gelu", "gelu_tanh"], from: -5, to: 5, at: 2.7, subtract: "gelu" },
};

// The table's last two columns: a title, a series of the response, and what is greatest at its peak.
const EXTREMES = [["Lowest value", "y", (y) => -y], ["Greatest slope", "dx", (dx) => dx]];
const GAPS = [["Largest gap", "y", Math.abs], ["Largest gap in slope", "dx", Math.abs]];

// Sets the section up, and gives the function that loads its curves again.
export function activationsSection(api, listed) {
  const { elements: fields } = $("curves");
  const cursor = $("cursor");
  const steps = Number(cursor.max);
  const activations = listed
    .filter(({ elementwise }) => elementwise)
    .map((each, i) => ({ ...each, hue: HUES[i % HUES.length], box: html("input", { type: "checkbox" }) }));
  const ticked = () => activations.filter(({ box }) => box.checked);
  const [values, slopes] = [new Plot($("values"), point), new Plot($("slopes"), point)];
  let shown = { xs: grid(0, 1, steps), curves: [] };

  const update = updater($("activations"), load, (loaded) => draw((shown = loaded ?? { ...shown, curves: [] })));

  async function load() {
    const [from, to] = [fields.from.valueAsNumber, fields.to.valueAsNumber];
    if (!(from < to)) throw new Error("The range needs two numbers, the lower one first.");
    const xs = grid(from, to, steps);
    const base = activations.find(({ name }) => name === fields.subtract.value);
    const others = ticked().filter((each) => each !== base);
    if (base && !others.length) throw new Error(`Tick another activation, to subtract ${base.name} from.`);
    return { xs, base, curves: await Promise.all(others.map((each) => loadCurve(each, base, xs))) };
  }

  async function loadCurve(activation, base, xs) {
    const curve = async (x) => {
      const [own, less] = await Promise.all([evaluate(activation, x), base && evaluate(base, x)]);
      const minus = (series) => own[series].map((value, i) => value - (less?.[series][i] ?? 0));
      return { y: minus("y"), dx: minus("dx") };
    };
    const peak = ([, series, score]) => findPeak(async (x) => (await curve(x))[series], score, xs[0], xs.at(-1));
    const [points, ...peaks] = await Promise.all([curve(xs), ...(base ? GAPS : EXTREMES).map(peak)]);
    const formula = base ? `${activation.name}(x) − ${base.name}(x)` : activation.formula;
    return { ...activation, ...points, formula, peaks };
  }

  function evaluate({ name, parameters }, x) {
    const given = Object.keys(parameters).map((each) => [each, fields[each].valueAsNumber]);
    return api.call(`activations/${name}`, { x, derivative: true, dtype: "float64", ...Object.fromEntries(given) });
  }

  function point(share) {
    cursor.value = share * steps;
    draw(shown);
  }

  function draw({ xs, curves, base }) {
    const at = cursor.valueAsNumber;
    $("values-title").textContent = base ? `Value, f(x) − ${base.name}(x)` : "Value, f(x)";
    $("slopes-title").textContent = base ? `Slope, f′(x) − ${base.name}′(x)` : "Slope, f′(x)";
    [$("value-peak").textContent, $("slope-peak").textContent] = (base ? GAPS : EXTREMES).map(([title]) => title);
    values.showCurves(xs, curves.map(({ hue, y }) => ({ hue, ys: y })), at);
    slopes.showCurves(xs, curves.map(({ hue, dx }) => ({ hue, ys: dx })), at);
    cursor.nextSibling.textContent = cursor.ariaValueText = format(xs[at], 8);
    for (const slider of [fields.alpha, fields.beta]) slider.nextSibling.textContent = slider.value;
    $("readings").replaceChildren(...curves.map((curve) => reading(curve, at)));
  }

  function apply({ names, at, ...settings }) {
    for (const { name, box } of activations) box.checked = names.includes(name);
    for (const [name, value] of Object.entries({ subtract: "", ...settings })) fields[name].value = value;
    cursor.value = ((at - settings.from) / (settings.to - settings.from)) * steps;
  }

  function currentSettings() {
    const settings = Object.fromEntries(new FormData($("curves")));
    return { names: ticked().map(({ name }) => name), at: shown.xs[cursor.valueAsNumber], ...settings };
  }

  $("choices").append(...activations.map(({ name, hue, box }) => html("label", { "--hue": hue }, box, name)));
  fields.subtract.append(...activations.map(({ name }) => html("option", {}, name)));
  for (const [title, preset] of Object.entries(PRESETS)) {
    $("presets").appendChild(html("button", { type: "button" }, title)).onclick = () => {
      apply(preset);
      update();
    };
  }
  $("curves").oninput = ({ target }) => {
    const users = activations.filter(({ parameters }) => target.name in parameters);
    const shows = ({ name, box }) => box.checked || name === fields.subtract.value;
    if (users.length && !users.some(shows)) users[0].box.checked = true; // so that the slider bends something
    update();
  };
  cursor.oninput = () => draw(shown);
  $("activations").hidden = false;
  apply(remember($("activations"), currentSettings) ?? Object.values(PRESETS)[0]);
  return update;
}

function reading({ name, formula, hue, y, dx, peaks }, cursor) {
  const place = (at) => html("span", { class: "quiet" }, at === null ? "" : ` at ${format(at)}`);
  return html(
    "tr",
    {},
    html("th", { scope: "row", "--hue": hue }, name),
    html("td", { class: "wordy" }, formula),
    html("td", {}, format(y[cursor])),
    html("td", {}, format(dx[cursor])),
    ...peaks.map(({ value, at }) => html("td", {}, format(value), place(at))),
  );
}
