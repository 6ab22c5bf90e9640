"""Exit 0 if the gRPC server at HOST:PORT says SERVING. The images' health check."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=3
        )
    except grpc.RpcError as error:
        sys.exit(error.details())
if reply.status != reply.SERVING:
    sys.exit(reply.ServingStatus.Name(reply.status))
