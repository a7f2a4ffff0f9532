// What the Node peers share: the service's description, and the conversation with the runner.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { create, createFileRegistry, fromBinary, toBinary } from "@bufbuild/protobuf";
import { FileDescriptorSetSchema } from "@bufbuild/protobuf/wkt";

const descriptors = readFileSync(new URL("probe.binpb", import.meta.url));
const registry = createFileRegistry(fromBinary(FileDescriptorSetSchema, descriptors));

export const service = registry.getService("probe.Probe");

function codec(name) {
  const schema = registry.getMessage(name);
  return {
    encode: (fields) => Buffer.from(toBinary(schema, create(schema, fields))),
    decode: (bytes) => fromBinary(schema, bytes),
  };
}

export const Task = codec("probe.Task");
export const Reply = codec("probe.Reply");

export const ECHO_INITIAL = "x-grpc-test-echo-initial";
export const ECHO_TRAILING = "x-grpc-test-echo-trailing-bin";

export const taskOf = (order, size = order.sizes[0]) => ({
  waitMs: BigInt(order.wait_ms),
  count: BigInt(order.count),
  payload: new Uint8Array(size),
});
export const pathOf = (order) => order.path ?? `/probe.Probe/${order.method}`;
export const uploads = (method) => method === "Upload" || method === "Chat";
export const downloads = (method) => method === "Download" || method === "Chat";

// The web clients read zero as no timeout, and Node fires a timer of 2^31 ms or more at once.
// Their drivers send such a budget as a bare header.
export const fitsTimer = (budgetMs) => budgetMs > 0 && budgetMs < 2 ** 31;

export function report(event, fields) {
  console.log(JSON.stringify({ event, ...fields }));
}

export function reportReply(order, reply) {
  report("reply", { id: order.id, size: reply.payload.length });
}

// `connect(target, gzip)` makes a connection, since these clients set compression on the whole of one.
// `call(connection, order, signal)` resolves to the call's status and the metadata that came back.
export async function obey(connect, call) {
  const connections = {};
  const controllers = {};
  for await (const line of createInterface({ input: process.stdin })) {
    const order = JSON.parse(line);
    if (order.order === "cancel") {
      controllers[order.id].abort();
      continue;
    }
    controllers[order.id] = new AbortController();
    const gzip = order.gzip !== null;
    const connection = (connections[[order.target, gzip]] ??= connect(order.target, gzip));
    call(connection, order, controllers[order.id].signal).then(({ code, message, initial, trailing }) =>
      report("status", { id: order.id, code, message, initial, trailing }),
    );
  }
  process.exit();
}
