// The connect-es clients: the Connect protocol on HTTP/2, or binary gRPC-Web through `fetch`.
import { EventEmitter, on, once } from "node:events";
import { ConnectError, createClient } from "@connectrpc/connect";
import { compressionGzip, createConnectTransport } from "@connectrpc/connect-node";
import { createGrpcWebTransport } from "@connectrpc/connect-web";
import {
  ECHO_INITIAL,
  ECHO_TRAILING,
  downloads,
  fitsTimer,
  obey,
  pathOf,
  report,
  reportReply,
  service,
  taskOf,
  uploads,
} from "./probe.mjs";

const { transport, budgetHeader } = {
  connect: {
    transport: (baseUrl, gzip) =>
      createConnectTransport({ baseUrl, httpVersion: "2", sendCompression: gzip ? compressionGzip : null }),
    budgetHeader: (ms) => ({ "connect-timeout-ms": `${ms}` }),
  },
  "grpc-web": {
    transport: (baseUrl) => createGrpcWebTransport({ baseUrl }),
    budgetHeader: (ms) => ({ "grpc-timeout": `${ms}m` }),
  },
}[process.argv[2]];

async function* tasks(order, replies, signal) {
  for (const size of order.sizes) {
    yield taskOf(order, size);
    if (order.in_turns) await replies.next();
  }
  if (order.hold_open) {
    await once(signal, "abort");
    signal.throwIfAborted();
  }
}

// The client takes its path from the names in the service's description.
function methodOf(transport, order) {
  const [, typeName, name] = pathOf(order).split("/");
  const method = { ...service.method[order.method.toLowerCase()], name, parent: { ...service, typeName } };
  return createClient({ ...service, methods: [method] }, transport)[method.localName];
}

async function call(transport, order, signal) {
  const status = { code: 0, message: "" };
  const options = {
    signal,
    headers: order.metadata,
    onHeader: (headers) => (status.initial = headers.get(ECHO_INITIAL)),
    onTrailer: (trailers) => (status.trailing = trailers.get(ECHO_TRAILING)),
  };
  if (fitsTimer(order.budget_ms)) options.timeoutMs = order.budget_ms;
  else if (order.budget_ms !== null) Object.assign(options.headers, budgetHeader(order.budget_ms));
  try {
    const events = new EventEmitter();
    const request = uploads(order.method) ? tasks(order, on(events, "reply"), signal) : taskOf(order);
    const response = methodOf(transport, order)(request, options);
    for await (const reply of downloads(order.method) ? response : [response]) {
      reportReply(order, reply);
      events.emit("reply");
    }
    return status;
  } catch (error) {
    const { code, rawMessage } = ConnectError.from(error);
    return { code, message: rawMessage };
  }
}

report("listening", { port: null });
await obey((target, gzip) => transport(`http://${target}`, gzip), call);
