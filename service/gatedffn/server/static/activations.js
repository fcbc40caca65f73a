// The activations and their derivatives, as the server computes them.
import { updater } from "./api.js";
import { $, format, html } from "./dom.js";
import { Plot } from "./plot.js";

const HUES = [25, 355, 60, 95, 300, 225, 262, 330, 155, 190, 122];
const SIGHTS = {
  "The usual three": { names: ["relu", "gelu", "silu"], from: -5, to: 3, at: -1 },
  "ReLU's corner": { names: ["relu", "leaky_relu"], from: -2, to: 2, at: 0 },
  "SiLU's dip": { names: ["silu"], from: -7, to: 1, at: -1.28 },
  "Sigmoid's slope": { names: ["sigmoid"], from: -8, to: 8, at: 0 },
  "The two GELUs": { names: ["gelu", "gelu_tanh"], from: -5, to: 5, at: 2.7, difference: true },
};

export function showActivations(api, listed) {
  const { elements: fields } = $("curves");
  const cursor = $("cursor");
  const steps = Number(cursor.max);
  const activations = listed
    .filter(({ elementwise }) => elementwise)
    .map((each, i) => ({ ...each, hue: HUES[i % HUES.length], box: html("input", { type: "checkbox" }) }));
  const [values, slopes] = [new Plot($("values"), point), new Plot($("slopes"), point)];
  let shown = { xs: Array.from({ length: steps + 1 }, (_, i) => i / steps), curves: [] };

  const update = updater(load, (loaded) => draw((shown = loaded ?? { ...shown, curves: [] })), $("curves-error"));

  async function load() {
    const [from, to] = [fields.from.valueAsNumber, fields.to.valueAsNumber];
    if (!(from < to)) throw new Error("The range needs two numbers, the lower one first.");
    const xs = Array.from({ length: steps + 1 }, (_, i) => (from * (steps - i) + to * i) / steps);
    const chosen = activations.filter(({ box }) => box.checked);
    const curves = await Promise.all(chosen.map((activation) => evaluate(activation, xs)));
    return { xs, ...(fields.difference.checked && curves.length > 1 ? lessTheFirst(curves) : { curves }) };
  }

  async function evaluate(activation, x) {
    const parameters = Object.keys(activation.parameters).map((name) => [name, fields[name].valueAsNumber]);
    const body = { x, derivative: true, dtype: "float64", ...Object.fromEntries(parameters) };
    const { y, dx } = await api.call(`activations/${activation.name}`, body);
    return { ...activation, y, dx };
  }

  function point(share) {
    cursor.value = share * steps;
    draw(shown);
  }

  function draw({ xs, curves, subtracted }) {
    const at = cursor.valueAsNumber;
    $("values-title").textContent = subtracted ? `Value, f(x) − ${subtracted}(x)` : "Value, f(x)";
    $("slopes-title").textContent = subtracted ? `Slope, f′(x) − ${subtracted}′(x)` : "Slope, f′(x)";
    values.showCurves(xs, curves.map(({ hue, y }) => ({ hue, ys: y })), at);
    slopes.showCurves(xs, curves.map(({ hue, dx }) => ({ hue, ys: dx })), at);
    cursor.nextSibling.textContent = cursor.ariaValueText = format(xs[at]);
    for (const slider of [fields.alpha, fields.beta]) slider.nextSibling.textContent = slider.value;
    $("readings").replaceChildren(...curves.map((curve) => reading(curve, xs, at)));
  }

  function see({ names, from, to, at, difference = false }) {
    for (const { name, box } of activations) box.checked = names.includes(name);
    [fields.from.value, fields.to.value, fields.difference.checked] = [from, to, difference];
    cursor.value = ((at - from) / (to - from)) * steps;
    update();
  }

  $("choices").append(...activations.map(({ name, hue, box }) => html("label", { "--hue": hue }, box, name)));
  for (const [title, sight] of Object.entries(SIGHTS)) {
    $("sights").appendChild(html("button", { type: "button" }, title)).onclick = () => see(sight);
  }
  $("curves").oninput = ({ target }) => {
    const users = activations.filter(({ parameters }) => target.name in parameters);
    if (users.length && !users.some(({ box }) => box.checked)) users[0].box.checked = true; // so that a slider shows
    update();
  };
  cursor.oninput = () => draw(shown);
  $("activations").hidden = false;
  see(Object.values(SIGHTS)[0]);
}

function lessTheFirst(curves) {
  const [first] = curves;
  const minus = (a, b) => a.map((value, i) => value - b[i]);
  return {
    subtracted: first.name,
    curves: curves.slice(1).map(({ name, hue, y, dx }) => {
      return { name, hue, formula: `${name}(x) − ${first.name}(x)`, y: minus(y, first.y), dx: minus(dx, first.dx) };
    }),
  };
}

function reading({ name, formula, hue, y, dx }, xs, at) {
  const extreme = (series, choose) => {
    const value = choose(...series);
    const i = series.indexOf(value);
    const where = series[i + 1] === value ? "" : ` at ${format(xs[i], 3)}`; // a plateau has no one place
    return html("td", {}, format(value), html("span", { class: "quiet" }, where));
  };
  return html(
    "tr",
    {},
    html("th", { scope: "row", "--hue": hue }, name),
    html("td", { class: "wordy" }, formula),
    html("td", {}, format(y[at])),
    html("td", {}, format(dx[at])),
    extreme(y, Math.min),
    extreme(dx, Math.max),
  );
}
