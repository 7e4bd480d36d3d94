// Runs a WebAssembly program with this process's standard streams.
const { readFileSync } = require("fs");
const { WASI } = require("wasi");

const wasi = new WASI({ version: "preview1", returnOnExit: true });
const compiled = new WebAssembly.Module(readFileSync(process.argv[2]));
process.exitCode = wasi.start(new WebAssembly.Instance(compiled, { wasi_snapshot_preview1: wasi.wasiImport }));
