// Makes the unary calls that stdin describes with grpc-js, and prints the status of each.

const { readFileSync } = require("node:fs");
const { connect } = require("node:net");
const grpc = require("@grpc/grpc-js");
const { loadSync } = require("@grpc/proto-loader");

const { Probe } = grpc.loadPackageDefinition(loadSync(`${__dirname}/../../../proto/probe.proto`)).probe;

async function run({ target, start_port, concurrency, config, lengths, calls }) {
  const options = { "grpc.service_config": config, "grpc.enable_http_proxy": 0 };
  const client = new Probe(`ipv4:${target}`, grpc.credentials.createInsecure(), options);
  const task = { payload: Buffer.alloc(lengths[0]) };
  const statuses = [];
  // grpc-js parses a config's waitForReady, but applies only the option of the call.
  const waitForReady = JSON.parse(config).methodConfig?.[0].waitForReady;
  const call = () =>
    new Promise((resolve) => client.unary(task, new grpc.Metadata({ waitForReady }), (error) => resolve(error?.code ?? 0)));
  await new Promise((resolve) => {
    const socket = connect(start_port, "127.0.0.1", () => resolve(socket.destroy()));
  });
  while (statuses.length < calls * concurrency) {
    statuses.push(...(await Promise.all(Array.from({ length: concurrency }, call))));
  }
  client.close();
  return statuses;
}

Promise.all(JSON.parse(readFileSync(0, "utf8")).map(run)).then((all) => console.log(JSON.stringify(all)));
