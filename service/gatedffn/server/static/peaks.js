// Where a function peaks, to more digits than the plot's points give.

const ROUNDS = 3;
const STEPS = 200;
const TIE = 1e-11; // relative; well above float64's rounding

// `count` + 1 evenly spaced numbers.
export function grid(from, to, count) {
  return Array.from({ length: count + 1 }, (_, i) => (from * (count - i) + to * i) / count);
}

// The { value, at } in the range where `score(value)` is greatest. `at` is null for a plateau, which has no one place.
// `evaluate(xs)` gives the values. Each round samples between the neighbours of the last round's best points.
export async function findPeak(evaluate, score, from, to) {
  let [low, high, value] = [from, to];
  for (let round = 0; round < ROUNDS; round++) {
    const xs = grid(Math.asinh(low), Math.asinh(high), STEPS).map(Math.sinh); // densest near 0, where activations bend
    const values = await evaluate(xs);
    value = values.reduce((best, each) => (score(each) >= score(best) ? each : best));
    const ties = values.map((each) => score(value) - score(each) <= TIE * Math.abs(value));
    const last = ties.lastIndexOf(true);
    [low, high, value] = [xs[ties.lastIndexOf(false, last)] ?? low, xs[last + 1] ?? high, values[last]];
  }
  if (high - low > (to - from) / 100) return { value, at: null };
  return { value, at: low <= 0 && 0 <= high ? 0 : (low + high) / 2 };
}
