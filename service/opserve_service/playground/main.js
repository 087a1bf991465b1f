// The playground: builds a request from the form, sends it, and renders the outputs.

import { convertToFloats, formatJson, parseJson } from "./json.js";
import { formatCurlSnippet, formatPythonSnippet } from "./snippets.js";
import { createElement, fillTable, renderTensor } from "./views.js";

const BASE_URL = new URL(".", location).href.slice(0, -1);
const $ = (id) => document.getElementById(id);
let opsByName = new Map();
let dtypesByTensorName = new Map();
// The response to any earlier run is discarded.
let latestRunId = 0;

// Sends a GET to `path`, or a POST if there is a `body`. Returns the response's JSON and timings.
async function sendRequest(path, body) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(BASE_URL + path, { method: body ? "POST" : "GET", headers, body }).catch(() => {
    throw new Error("The service is unreachable.");
  });
  if (response.status === 401) {
    throw new Error(key ? "That API key is not valid." : "This service needs an API key. Enter one above.");
  }
  const content = parseJson(await response.text());
  if (!response.ok) throw Object.assign(new Error(content.error), { code: content.code });
  return { ...content, timings: response.headers.get("server-timing") };
}

async function loadPage() {
  await refreshDevicesAndTensors();
  if (opsByName.size) return;
  opsByName = new Map((await sendRequest("/v1/ops")).ops.map((op) => [op.name, op]));
  $("op").replaceChildren(...[...opsByName.keys()].map((name) => new Option(name)));
  $("op").value = "cdist";
  await handleOpChange();
}

// Returns the listed `tensors`, and the text to show if there are none.
async function listTensors() {
  try {
    return { ...(await sendRequest("/v1/tensors")), emptyText: "None yet." };
  } catch (error) {
    if (error.code !== "no_store") throw error;
    return { tensors: [], emptyText: `This service has no store: ${error.message}.` };
  }
}

async function refreshDevicesAndTensors() {
  fillTable($("tensors"), [], []);
  const [{ devices }, { tensors, emptyText }] = await Promise.all([sendRequest("/v1/devices"), listTensors()]);
  dtypesByTensorName = new Map(tensors.map(({ name, dtype }) => [name, dtype]));
  const [deviceNames, selectedDevice] = [new Set(devices.map(({ name }) => name)), $("device").value];
  $("device").replaceChildren(...[...deviceNames].map((name) => new Option(name, name, false, name === selectedDevice)));
  const deviceRows = devices.map(({ name, model, threads, memory_bytes, ready }) => [
    name,
    model,
    threads ?? "",
    `${(memory_bytes / 2 ** 30).toFixed(1)} GiB`,
    ready ? "yes" : "no",
  ]);
  fillTable($("devices"), ["Name", "Model", "Threads", "Memory", "Ready"], deviceRows);
  const createUseButton = (name) =>
    createElement("button", { onclick: createHandler(() => useAsFirstInput(name)) }, "Use as first input");
  const tensorRows = tensors
    .filter(({ kept }) => !kept)
    .map(({ name, dtype, shape }) => [name, dtype, `(${shape.join(", ")})`, createUseButton(name)]);
  fillTable($("tensors"), tensorRows.length ? ["Name", "Dtype", "Shape", ""] : [emptyText], tensorRows);
}

// Returns the JSON in the text area `id`: an object for the attrs, and otherwise an array.
function parseField(id) {
  const isList = id !== "attrs";
  let value;
  try {
    value = parseJson($(id).value.trim() || (isList ? "[]" : "{}"));
  } catch (error) {
    throw new Error(`The ${id} are not JSON: ${error.message}. NaN and Infinity need quotes.`);
  }
  if (value?.constructor !== (isList ? Array : Object)) {
    throw new Error(`The ${id} must be a JSON ${isList ? "array, in [ and ]" : "object, in { and }"}.`);
  }
  return value;
}

function buildRequest() {
  const [kind, device, mode] = ["kind", "device", "mode"].map((id) => $(id).value);
  if (!opsByName.size) throw new Error("The ops have not loaded. Is a key needed?");
  const sens = kind === "forward" ? [] : parseField("sens");
  return { inputs: parseField("inputs"), attrs: parseField("attrs"), kind, device, mode, ...(sens.length && { sens }) };
}

function setInputs(inputs) {
  $("inputs").value = inputs.length ? `[\n${inputs.map((input) => `  ${formatJson(input)}`).join(",\n")}\n]` : "[]";
}

// Shows the selected op's documentation, and runs its example.
async function handleOpChange() {
  const { signature, doc, example } = opsByName.get($("op").value);
  $("signature").textContent = signature;
  $("doc").replaceChildren(...doc.split("`").map((text, i) => (i % 2 ? createElement("code", {}, text) : text)));
  setInputs(example.request.inputs);
  $("sens").value = "";
  $("attrs").value = formatJson(example.request.attrs ?? {});
  await handleKindChange();
}

// Runs the op. Most examples have integer inputs, so a gradient converts the first to floats.
async function handleKindChange() {
  $("sens").parentElement.hidden = $("kind").value === "forward";
  if ($("kind").value !== "forward") {
    const inputs = parseField("inputs");
    const firstNumeric = inputs.findIndex((input) => Array.isArray(input) && typeof input.flat(Infinity)[0] !== "boolean");
    setInputs(inputs.map((input, i) => (i === firstNumeric ? convertToFloats(input) : input)));
    return runOp().catch((error) => {
      setInputs(inputs);
      throw new Error(`Cannot compute the gradient: ${error.message}`);
    });
  }
  return runOp();
}

async function useAsFirstInput(tensorName) {
  setInputs([{ ref: tensorName }, ...parseField("inputs").slice(1)]);
  await runOp();
}

async function runOp() {
  const runId = ++latestRunId;
  $("outputs").replaceChildren();
  $("timings").textContent = "";
  $("snippet").hidden = true;
  const [request, startTime] = [buildRequest(), performance.now()];
  const { outputs, device, timings } = await sendRequest(`/v1/ops/${$("op").value}`, formatJson(request));
  if (runId !== latestRunId) return;
  const phases = timings.replaceAll(/;dur=([\d.]+)/g, (_, ms) => ` ${Number(ms).toFixed(2)}`);
  $("timings").textContent = `${(performance.now() - startTime).toFixed(1)} ms in total, on ${device}: ${phases} ms`;
  const wrtIndices = request.kind === "forward" ? [] : getWrtIndices(request.inputs);
  const gradientTitles = wrtIndices.map((i) => `Gradient for input ${i}`);
  const getTitle = (i) => gradientTitles[i - outputs.length + gradientTitles.length] ?? `Output ${i}`;
  $("outputs").replaceChildren(...outputs.map((tensor, i) => renderTensor(getTitle(i), tensor)));
}

// Returns the indices of the `inputs` that the service differentiates by default: every
// floating-point tensor or, if there is none, every float scalar.
function getWrtIndices(inputs) {
  const isFloat = (input) =>
    input.constructor === Object
      ? /f/i.test(input.dtype ?? dtypesByTensorName.get(input.ref) ?? "float")
      : [input].flat(Infinity).some((element) => typeof element !== "boolean" && !/^-?\d+$/.test(element));
  const floatIndices = [...inputs.keys()].filter((i) => isFloat(inputs[i]));
  const tensorIndices = floatIndices.filter((i) => [Array, Object].includes(inputs[i].constructor));
  return tensorIndices.length ? tensorIndices : floatIndices;
}

// The snippet is also shown, because the clipboard is available only on HTTPS or loopback.
async function copySnippet(formatSnippet) {
  const text = formatSnippet(BASE_URL, $("op").value, buildRequest(), Boolean(sessionStorage.getItem("key")));
  Object.assign($("snippet"), { textContent: text, hidden: false });
  await navigator.clipboard?.writeText(text).catch(() => {});
}

// Returns an event handler that runs `action`, and shows any error that it throws.
function createHandler(action) {
  return async (event) => {
    event?.preventDefault();
    $("error").hidden = true;
    try {
      await action();
    } catch (error) {
      Object.assign($("error"), { textContent: error.message, hidden: false });
    }
  };
}

$("op").onchange = createHandler(handleOpChange);
$("kind").onchange = createHandler(handleKindChange);
$("call").onsubmit = createHandler(() => Promise.all([runOp(), refreshDevicesAndTensors()]));
$("call").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("call").requestSubmit();
};
$("curl").onclick = createHandler(() => copySnippet(formatCurlSnippet));
$("python").onclick = createHandler(() => copySnippet(formatPythonSnippet));
$("sign-in").onsubmit = createHandler(() => {
  if (/[^ -~]/.test($("key").value.trim())) throw new Error("An API key has only ASCII characters.");
  sessionStorage.setItem("key", $("key").value.trim());
  return loadPage();
});
createHandler(loadPage)();
