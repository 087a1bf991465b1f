// Formats a request as code to paste. The code reads the API key from OPSERVE_API_KEY, and never
// contains it.

import { formatJson } from "./json.js";

const PYTHON_LITERALS = new Map([
  [true, "True"],
  [false, "False"],
  [null, "None"],
  ...["NaN", "Infinity", "-Infinity"].map((name) => [name, `float("${name}")`]),
]);

// Returns a curl command that sends `request` to `op` at `baseUrl`.
export function formatCurlSnippet(baseUrl, op, request, needsKey) {
  const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const headerOptions = needsKey ? ['-H "Authorization: Bearer $OPSERVE_API_KEY"'] : [];
  return [
    `curl ${quoteForShell(`${baseUrl}/v1/ops/${op}`)}`,
    ...headerOptions,
    `-d ${quoteForShell(formatJson(request))}`,
  ].join(" \\\n  ");
}

// Returns a Python script that sends the same request through the SDK.
export function formatPythonSnippet(baseUrl, op, { inputs, attrs, kind, device, mode, sens }) {
  const toPython = (value) => formatJson(value, (scalar) => PYTHON_LITERALS.get(scalar) ?? JSON.stringify(scalar));
  const keywordArguments = Object.entries(attrs).map(([name, value]) => `${name}=${toPython(value)}`);
  const callArguments = [...[op, ...inputs].map(toPython), ...keywordArguments];
  if (sens) callArguments.push(`sens=(${sens.map(toPython).join(", ")},)`);
  return [
    "import opserve",
    "",
    `client = opserve.Client(${toPython(baseUrl)}).options(device=${toPython(device)}, mode=${toPython(mode)})`,
    `print(client.${kind === "forward" ? "run" : kind}(${callArguments.join(", ")}))`,
  ].join("\n");
}
