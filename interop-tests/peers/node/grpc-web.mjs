// The gRPC project's own web client, in its base64 text mode.
import Xhr from "xhr2";
import {
  ECHO_INITIAL,
  ECHO_TRAILING,
  Reply,
  Task,
  downloads,
  fitsTimer,
  obey,
  pathOf,
  report,
  reportReply,
  taskOf,
} from "./probe.mjs";

// A browser shows the response so far after each chunk, and streams depend on it. xhr2 does not.
globalThis.XMLHttpRequest = class extends Xhr {
  constructor() {
    super();
    this.addEventListener("progress", () => {
      this.responseText = Buffer.concat(this._responseParts).toString();
      this.dispatchEvent({ type: "readystatechange" });
    });
  }
};
const { default: web } = await import("grpc-web");
const client = new web.GrpcWebClientBase({ format: "text" });

function call(baseUrl, order, signal) {
  const path = pathOf(order);
  const shape = downloads(order.method) ? web.MethodType.SERVER_STREAMING : web.MethodType.UNARY;
  const method = new web.MethodDescriptor(path, shape, Object, Object, Task.encode, Reply.decode);
  const headers = order.metadata;
  if (fitsTimer(order.budget_ms)) headers.deadline = `${Date.now() + order.budget_ms}`;
  else if (order.budget_ms !== null) headers["grpc-timeout"] = `${order.budget_ms}m`;

  return new Promise((resolve) => {
    const stream = client.serverStreaming(baseUrl + path, taskOf(order), headers, method);
    const status = { code: web.StatusCode.UNKNOWN, message: "no status came" };
    stream.on("data", (reply) => reportReply(order, reply));
    stream.on("status", ({ code, details, metadata }) =>
      Object.assign(status, { code, message: details, trailing: metadata?.[ECHO_TRAILING] }),
    );
    // This client shows the initial metadata only after the status.
    stream.on("metadata", (metadata) => (status.initial = metadata[ECHO_INITIAL]));
    stream.on("end", () => resolve(status));
    stream.on("error", resolve);
    // This client gives no status for a call that it cancelled itself.
    signal.addEventListener("abort", () => {
      resolve({ code: web.StatusCode.CANCELLED, message: "cancelled by the runner" });
      stream.cancel();
    });
  });
}

report("listening", { port: null });
await obey((target) => `http://${target}`, call);
