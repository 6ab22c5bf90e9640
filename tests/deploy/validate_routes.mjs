// Checks the Gateway API objects on standard input against their schemas, and prints what is wrong.
import { readFileSync } from "node:fs";
import * as models from "@kubernetes-models/gateway-api/gateway.networking.k8s.io/v1";

// The validator passes fields that it does not know. It also never reads them, which gives them away.
function watch(value, path, unread) {
  if (typeof value !== "object" || value === null) return value;
  const copy = Array.isArray(value) ? [] : {};
  for (const [key, child] of Object.entries(value)) {
    const watched = watch(child, `${path}.${key}`, unread);
    unread.add(`${path}.${key}`);
    const get = () => (unread.delete(`${path}.${key}`), watched);
    Object.defineProperty(copy, key, { get, enumerable: true });
  }
  return copy;
}

for (const route of JSON.parse(readFileSync(0, "utf8"))) {
  const unread = new Set();
  const model = new models[route.kind](route);
  model.spec = watch(route.spec, "spec", unread);
  try {
    model.validate();
  } catch (error) {
    console.log(`${route.kind}: ${error.message}`);
  }
  for (const path of unread) console.log(`${route.kind}: unknown field ${path}`);
}
