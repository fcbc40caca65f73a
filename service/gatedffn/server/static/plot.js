// Curves or bars in an <svg>. It is drawn in pixels and again when it is resized, so that its text never scales.
import { format, svg } from "./dom.js";

const MARGIN = { left: 58, right: 14, top: 8, bottom: 24 };
const TICK_PIXELS = { x: 70, y: 34 };
const TICK_DIGITS = 10;
const DIGIT_PIXELS = 7;
const DASH_POINTS = 10;

export class Plot {
  #element;
  #content;
  #left = MARGIN.left; // wider where the labels are long

  // `point(share)` is told how far along the x axis the pointer is, from 0 to 1.
  constructor(element, point) {
    this.#element = element;
    new ResizeObserver(() => this.#draw()).observe(element);
    element.onpointermove = element.onpointerdown = ({ clientX }) => {
      const { left, width } = element.getBoundingClientRect();
      point?.((clientX - left - this.#left) / (width - this.#left - MARGIN.right));
    };
  }

  // Each curve is { hue, ys }, with a y for each of `xs`. `cursor` is an index into them.
  showCurves(xs, curves, cursor) {
    this.#show([xs[0], xs.at(-1)], 0, curves.flatMap(({ ys }) => ys), (x, y, height) => {
      const points = curves.map(({ ys }) => xs.map((at, i) => `${x(at)},${y(ys[i])}`));
      // The curves take turns on top, so that where they coincide, each shows as dashes.
      const isOnTop = (n, i) => i > 0 && Math.floor((i - 1) / DASH_POINTS) % curves.length === n;
      const dashes = (n) => points[n].map((point, i) => (isOnTop(n, i) ? "L" : "M") + point).join("");
      return [
        svg("path", { class: "guide", d: `M${x(xs[cursor])},${MARGIN.top}V${height - MARGIN.bottom}` }),
        ...curves.map(({ hue }, n) => svg("polyline", { class: "curve", "--hue": hue, points: points[n].join(" ") })),
        ...curves.map(({ hue }, n) => svg("path", { class: "curve", "--hue": hue, d: dashes(n) })),
        ...curves.map(({ hue, ys }) => svg("circle", { "--hue": hue, cx: x(xs[cursor]), cy: y(ys[cursor]), r: 4 })),
      ];
    });
  }

  showBars(values) {
    this.#show([-0.5, values.length - 0.5], 1, [0, ...values], (x, y) => {
      const width = Math.max(0.75, 0.7 * (x(1) - x(0)));
      const bars = (name, wanted, reach) => {
        const strokes = values.map((value, i) => (wanted(value) ? `M${x(i)},${reach(value)}` : ""));
        return svg("path", { class: name, "stroke-width": width, d: strokes.join("") });
      };
      const toValue = (value) => `${y(0)}V${y(value)}`;
      return [
        bars("positive", (value) => value > 0, toValue),
        bars("negative", (value) => value < 0, toValue),
        bars("dead", (value) => value === 0, () => `${y(0) - 1.5}v3`),
      ];
    });
  }

  #show(xRange, leastXStep, values, marks) {
    const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
    const room = Math.max(0.06 * (high - low), 1e-8 * Math.abs(high)) || 1; // enough for the ticks' labels to differ
    this.#content = { xRange, leastXStep, yRange: [low - room, high + room], marks };
    this.#draw();
  }

  #draw() {
    const { width, height } = this.#element.getBoundingClientRect();
    if (!this.#content || !width) return;
    const { xRange, leastXStep, yRange, marks } = this.#content;
    const [right, top, bottom] = [width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const label = (at) => format(at, TICK_DIGITS);
    const yTicks = ticks(yRange, (bottom - top) / TICK_PIXELS.y, 0);
    const left = (this.#left = Math.max(MARGIN.left, ...yTicks.map((at) => 10 + DIGIT_PIXELS * label(at).length)));
    const [x, y] = [scale(xRange, left, right), scale(yRange, bottom, top)];
    const rule = (at, d) => svg("path", { class: at === 0 ? "axis" : "grid", d });
    this.#element.replaceChildren(
      ...ticks(xRange, (right - left) / TICK_PIXELS.x, leastXStep).flatMap((at) => [
        leastXStep ? "" : rule(at, `M${x(at)},${top}V${bottom}`),
        svg("text", { x: x(at), y: height - 6, "text-anchor": "middle" }, label(at)),
      ]),
      ...yTicks.flatMap((at) => [
        rule(at, `M${left},${y(at)}H${right}`),
        svg("text", { x: left - 8, y: y(at) + 4, "text-anchor": "end" }, label(at)),
      ]),
      ...marks(x, y, height),
    );
  }
}

function scale([from, to], start, end) {
  return (value) => Math.round(100 * (start + ((value - from) / (to - from)) * (end - start))) / 100;
}

// About `count` round numbers in the range, a step of 1, 2 or 5 times a power of ten apart.
function ticks([from, to], count, leastStep) {
  const rough = Math.max((to - from) / count, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => 1.4 * multiple * power >= rough);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
}
