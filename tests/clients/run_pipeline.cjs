// Runs a transformers.js pipeline on a model directory. Reads text or audio as JSON from stdin, and writes JSON to stdout.
const fs = require("node:fs");
const { pipeline } = require("@huggingface/transformers");

async function main() {
  const [task, modelDirectory] = process.argv.slice(2);
  const run = await pipeline(task, modelDirectory, { subfolder: "", dtype: "fp32", local_files_only: true });
  const input = JSON.parse(fs.readFileSync(0));
  const result = await run(Array.isArray(input) ? Float32Array.from(input) : input, { max_new_tokens: 40 });
  process.stdout.write(JSON.stringify(result));
}

main().catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
