// The grpc-js peer: a Probe server, and a client that obeys the runner.
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import {
  ECHO_INITIAL,
  ECHO_TRAILING,
  Reply,
  Task,
  downloads,
  obey,
  pathOf,
  report,
  reportReply,
  service,
  taskOf,
  uploads,
} from "./probe.mjs";

const definition = {};
const handlers = {};
for (const { name } of service.methods) {
  definition[name] = {
    path: `/probe.Probe/${name}`,
    requestStream: uploads(name),
    responseStream: downloads(name),
    requestSerialize: Task.encode,
    requestDeserialize: Task.decode,
    responseSerialize: Reply.encode,
    responseDeserialize: Reply.decode,
  };
  handlers[name] = (call, respond) => handle(name, call, respond);
}

async function handle(method, call, respond) {
  const [id] = call.metadata.get("x-call-id");
  // No deadline is Infinity, which JSON writes as null.
  report("started", { id, budget_ms: call.getDeadline() - Date.now() });
  const controller = new AbortController();
  call.on("cancelled", () => controller.abort());
  try {
    report("ended", { id, finished: await work(id, method, call, respond, controller.signal) });
  } catch (error) {
    if (!controller.signal.aborted) throw error;
    report("ended", { id, finished: false });
  }
}

function only(metadata, name) {
  const selected = new grpc.Metadata();
  for (const value of metadata.get(name)) selected.add(name, value);
  return selected;
}

// Resolves to whether the work ran to its end.
async function work(id, method, call, respond, signal) {
  const replySizes = call.metadata.get("x-reply-sizes").flatMap((sizes) => sizes.split(" "));
  const nextReply = () => ({ payload: new Uint8Array(Number(replySizes.shift() ?? 0)) });
  const [failure] = call.metadata.get("x-fail-with-bin");
  if (call.metadata.get(ECHO_INITIAL).length > 0) call.sendMetadata(only(call.metadata, ECHO_INITIAL));

  let count = 0n;
  const tasks = uploads(method) ? call.iterator({ destroyOnReturn: false }) : [call.request];
  for await (const task of tasks) {
    report("received", { id, size: task.payload.length });
    if (failure) {
      const status = { code: grpc.status.UNKNOWN, details: failure.toString() };
      if (downloads(method)) call.emit("error", status);
      else respond(status);
      return false;
    }
    count++;
    for (let rounds = method === "Download" ? task.count : 1; rounds > 0; rounds--) {
      await sleep(Number(task.waitMs), null, { signal });
      if (downloads(method)) call.write(nextReply());
    }
  }
  const trailers = only(call.metadata, ECHO_TRAILING);
  if (downloads(method)) call.end(trailers);
  else respond(null, uploads(method) ? { count } : nextReply(), trailers);
  return true;
}

function call(client, order, signal) {
  const shape = { Unary: "Unary", Download: "ServerStream", Upload: "ClientStream", Chat: "BidiStream" };
  const options = order.budget_ms === null ? {} : { deadline: Date.now() + order.budget_ms };
  const stream = client[`make${shape[order.method]}Request`](
    pathOf(order),
    Task.encode,
    Reply.decode,
    ...(uploads(order.method) ? [] : [taskOf(order)]),
    grpc.Metadata.fromHttp2Headers(order.metadata),
    options,
    ...(downloads(order.method) ? [] : [(error, reply) => error || reportReply(order, reply)]),
  );
  signal.addEventListener("abort", () => stream.cancel());

  // Sends all that may be sent before the next reply.
  function send() {
    while (order.sizes.length > 0) {
      stream.write(taskOf(order, order.sizes.shift()));
      if (order.in_turns) return;
    }
    if (!order.hold_open) stream.end();
  }
  if (uploads(order.method)) send();
  stream.on("data", (reply) => {
    reportReply(order, reply);
    if (order.in_turns) send();
  });

  let initial;
  stream.on("metadata", (metadata) => ([initial] = metadata.get(ECHO_INITIAL)));
  return new Promise((resolve) => {
    const settle = ({ code, details, metadata }) => {
      const trailing = metadata.get(ECHO_TRAILING)[0]?.toString("base64");
      // The status event overtakes replies that are still buffered.
      setImmediate(resolve, { code, message: details, initial, trailing });
    };
    stream.on("error", settle).on("status", settle);
  });
}

const server = new grpc.Server();
server.addService(definition, handlers);
const bind = promisify(server.bindAsync.bind(server));
report("listening", { port: await bind("127.0.0.1:0", grpc.ServerCredentials.createInsecure()) });

function connect(target, gzip) {
  return new grpc.Client(target, grpc.credentials.createInsecure(), {
    "grpc.enable_http_proxy": 0,
    "grpc.default_compression_algorithm": grpc.compressionAlgorithms[gzip ? "gzip" : "identity"],
  });
}

await obey(connect, call);
