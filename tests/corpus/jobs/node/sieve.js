const { Worker, isMainThread, parentPort } = require("worker_threads");
const { pbkdf2Sync } = require("crypto");
const { appendFile } = require("fs/promises");
const { once } = require("events");

async function main() {
  const worker = new Worker(__filename);
  for (let round = 0, key = "seed"; round < 400 * process.argv[2]; round++) {
    worker.postMessage(key);
    [key] = await once(worker, "message");
    await appendFile("keys.txt", `${round} ${key}\n`);
  }
  await worker.terminate();
}

const stretched = (key) => pbkdf2Sync(key, "salt", 60000, 16, "sha256").toString("hex");
isMainThread ? main() : parentPort.on("message", (key) => parentPort.postMessage(stretched(key)));
