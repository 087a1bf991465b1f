// Running peaks and drawdowns from typed arrays, with Node's fetch and no SDK.
// Rows are oldest first.
//   node drawdown.mjs [PRICES.csv]

import { readFile } from "node:fs/promises";

const url = process.env.OPSERVE_URL ?? "http://127.0.0.1:8000";
const ARRAYS = { float64: Float64Array, int64: BigInt64Array };
const JSON_LENGTH_HEADER = "inference-header-content-length";

async function sendRequest(method, path, body, headers) {
  const authorization = `Bearer ${process.env.OPSERVE_API_KEY ?? ""}`;
  const response = await fetch(url + path, {
    method,
    body,
    headers: { authorization, ...headers },
  });
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

// In both directions, a body is JSON and then the bytes of its tensors.
async function runGraph(graph, array, shape) {
  const json = JSON.stringify({ inputs: [{ dtype: "float64", shape, nbytes: array.byteLength }] });
  const headers = {
    [JSON_LENGTH_HEADER]: Buffer.byteLength(json),
    accept: "application/octet-stream",
  };
  const response = await sendRequest(
    "POST",
    `/v1/graphs/${graph}`,
    new Blob([json, array]),
    headers,
  );
  const bytes = await response.arrayBuffer();
  let offset = Number(response.headers.get(JSON_LENGTH_HEADER));
  const { outputs } = JSON.parse(new TextDecoder().decode(bytes.slice(0, offset)));
  return outputs.map(
    ({ dtype, nbytes }) => new ARRAYS[dtype](bytes.slice(offset, (offset += nbytes))),
  );
}

const readSibling = (name) => readFile(new URL(name, import.meta.url));
await sendRequest("PUT", "/v1/graphs/drawdown", await readSibling("drawdown.json"));

// The service reads the spreadsheet's file. A program that has its own numbers starts after this.
const file = await (process.argv[2] ? readFile(process.argv[2]) : readSibling("prices.csv"));
const table = await (
  await sendRequest("POST", "/v1/tensors", file, { "content-type": "text/csv" })
).json();
const { data, shape } = await (await sendRequest("GET", `/v1/tensors/${table.ref}`)).json();
await sendRequest("DELETE", `/v1/tensors/${table.ref}`);
const [{ columns, labels }] = table.tables;
const dates = labels.Date ?? labels.date ?? Object.values(labels)[0] ?? [...Array(shape[0]).keys()];
const prices = Float64Array.from(data, Number); // a missing value is NaN

const [peak, drawdown, worst, from, to] = await runGraph("drawdown", prices, shape);
const getColumn = (array, i) => dates.map((_, row) => array[row * columns.length + i]);
for (const [i, name] of columns.entries()) {
  const summary = { name, worst: worst[i], from: dates[from[i]], to: dates[to[i]] };
  console.log(
    JSON.stringify({ ...summary, peak: getColumn(peak, i), drawdown: getColumn(drawdown, i) }),
  );
}
