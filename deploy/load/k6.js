// Sends random rows to one module, and fails unless every response is a y of the right size.
//
//   k6 run --no-usage-report -e URL=http://127.0.0.1:8000 --vus 64 --duration 30s deploy/load/k6.js
//
// Also: -e MODULE=name (the first by default), -e ROWS=1, -e ENCODING=binary|json, and GATEDFFN_API_KEY.
import { check } from "k6";
import exec from "k6/execution";
import http from "k6/http";

const { URL, MODULE, ROWS = "1", ENCODING = "binary", GATEDFFN_API_KEY } = __ENV;
const BODIES = 16; // for each virtual user, made once so that k6 spends its time sending
const key = GATEDFFN_API_KEY ? { Authorization: `Bearer ${GATEDFFN_API_KEY}` } : {};
const rows = Number(ROWS);

export const options = {
  vus: 8,
  duration: "10s",
  thresholds: { checks: ["rate==1"] },
  summaryTrendStats: ["med", "p(99)", "p(99.9)", "max"],
};

const randomRow = (length) => Array.from({ length }, () => 2 * Math.random() - 1);

const encodings = {
  json: {
    type: "application/json",
    responseType: "text",
    encode: (width) => JSON.stringify({ x: Array.from({ length: rows }, () => randomRow(width)) }),
    count: (body) => JSON.parse(body).shape.reduce((a, b) => a * b),
  },
  // safetensors: the header's length in 8 bytes, the header in JSON, then the data.
  binary: {
    type: "application/x-safetensors",
    responseType: "binary",
    encode(width) {
      const bytes = 4 * rows * width;
      const text = JSON.stringify({ x: { dtype: "F32", shape: [rows, width], data_offsets: [0, bytes] } });
      const header = text.padEnd(8 * Math.ceil(text.length / 8));
      const body = new DataView(new ArrayBuffer(8 + header.length + bytes));
      body.setUint32(0, header.length, true);
      [...header].forEach((letter, at) => body.setUint8(8 + at, letter.charCodeAt(0)));
      randomRow(rows * width).forEach((value, at) => body.setFloat32(8 + header.length + 4 * at, value, true));
      return body.buffer;
    },
    count: (body) => (body.byteLength - 8 - new DataView(body).getUint32(0, true)) / 4,
  },
};
const encoding = encodings[ENCODING];

export function setup() {
  if (!URL) exec.test.abort("give the server's address: -e URL=http://127.0.0.1:8000");
  if (!encoding) exec.test.abort(`ENCODING is ${ENCODING}, but must be binary or json`);
  const base = URL.replace(/\/$/, "");
  const response = http.get(`${base}/modules${MODULE ? `/${encodeURIComponent(MODULE)}` : ""}`, { headers: key });
  if (response.status !== 200) exec.test.abort(response.body || response.error);
  const target = MODULE ? response.json() : response.json().modules[0];
  if (!target) exec.test.abort("the server has no modules");
  const name = target.experts ? `${target.name}.${target.expert_ids[0]}` : target.name; // one expert takes plain rows
  return { ...target, url: `${base}/ffn?module=${encodeURIComponent(name)}` };
}

const bodies = [];

export default function ({ url, d_model, d_out }) {
  const body = (bodies[exec.vu.iterationInScenario % BODIES] ??= encoding.encode(d_model));
  const response = http.post(url, body, {
    headers: { ...key, "Content-Type": encoding.type },
    responseType: encoding.responseType,
  });
  check(response, {
    "y has the right size": () => response.status === 200 && encoding.count(response.body) === rows * d_out,
  });
}
