// Streams a chat from a pelton server, cancels a second one, and shows the error of a third.
import path from "node:path";
import { parseArgs } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const { address, question } = parseArgs({
  options: {
    address: { type: "string", default: "127.0.0.1:50051" },
    question: { type: "string", default: "What is the capital of France?" },
  },
}).values;

const definition = protoLoader.loadSync("pelton/v1/text.proto", {
  includeDirs: [path.join(import.meta.dirname, "../../protos")],
  enums: String,
  defaults: true,
});
const { TextService } = grpc.loadPackageDefinition(definition).pelton.v1;
const client = new TextService(address, grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
if (process.env.PELTON_API_KEY) {
  metadata.set("authorization", `Bearer ${process.env.PELTON_API_KEY}`);
}

// Calls onPiece with each piece of the answer. call.cancel() frees the request in the server.
async function chat(params, onPiece) {
  const messages = [{ role: "user", content: question }];
  const call = client.generate({ chat: { messages }, params }, metadata);
  for await (const piece of call) onPiece(piece, call);
}

await chat({ maxTokens: 64, temperature: 0 }, ({ text, end }) => {
  process.stdout.write(text);
  if (end) console.log(`\n[${end.reason} after ${end.usage.completionTokens} tokens]`);
});

await chat({ ignoreEos: true }, (_, call) => call.cancel()).catch((error) => {
  console.log(`Cancelling after the first piece: ${grpc.status[error.code]}`);
});

await chat({ topP: 2 }, () => {}).catch((error) => {
  console.log(`Asking for top_p 2: ${grpc.status[error.code]}: ${error.details}`);
});

client.close();
