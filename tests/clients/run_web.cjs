// Runs the model named by the first argument in onnxruntime-web, with tensors as JSON on stdin and stdout.
const fs = require("node:fs");
const ort = require("onnxruntime-web");

async function main() {
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(process.argv[2]));
  const results = [];
  for (const feed of JSON.parse(fs.readFileSync(0))) {
    const inputs = Object.entries(feed).map(([name, [type, data, dims]]) => [name, new ort.Tensor(type, data, dims)]);
    const outputs = Object.entries(await session.run(Object.fromEntries(inputs)));
    results.push(Object.fromEntries(outputs.map(([name, tensor]) => [name, Array.from(tensor.data, Number)])));
  }
  process.stdout.write(JSON.stringify(results));
}

main().catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
