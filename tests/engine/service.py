"""Runs the engine service in processes of its own, and calls it as any client would."""

import json
import os
import queue
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pelton.v1 import common_pb2, engine_pb2, engine_pb2_grpc
from tests.server import TIMEOUT, free_port, wait_for

_PROGRAM = """
import json, sys
from pelton_common.access import Access
from pelton_common.errors import EngineFailure, StartupError
import pelton_engine.service
from pelton_engine.options import EngineOptions, ServiceOptions

engine, service, access = json.loads(sys.argv[1])
if engine["model"].startswith("{"):
    pelton_engine.service.LOOP_MODULE = "tests.engine.fake_loop"
    from tests.engine.control import faults
    faults.lay_in_journal()
try:
    options = ServiceOptions(access=Access(**access), **service)
    pelton_engine.service.serve(EngineOptions(**engine), options)
except (StartupError, EngineFailure) as error:
    sys.exit(str(error))
"""


def fake_model(**settings):
    return {"model": json.dumps(settings)}


def start(request_id, prompt_ids, output_ids=(), call_id=0, **params):
    message = engine_pb2.Start(prompt_ids=prompt_ids, output_ids=output_ids, call_id=call_id)
    message.params.CopyFrom(common_pb2.SamplingParams(**params))
    return engine_pb2.Command(request_id=request_id, start=message)


def cancel(request_id):
    return engine_pb2.Command(request_id=request_id, cancel=engine_pb2.Cancel())


class Service:
    def __init__(self, engine, access=None, port=None, **service):
        self.port = port or free_port()
        arguments = json.dumps([engine, service | {"port": self.port}, access or {}])
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, arguments],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        self.channel = self._connect()
        self.stub = engine_pb2_grpc.EngineServiceStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()
        self.process.kill()
        if not self.process.stderr.closed:
            assert "Traceback" not in self.exit()[1]

    def _connect(self):
        options = [
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        return grpc.insecure_channel(f"127.0.0.1:{self.port}", options)

    def health(self):
        """SERVING, NOT_SERVING, or None if nothing answers."""
        try:
            stub = health_pb2_grpc.HealthStub(self.channel)
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT)
        except grpc.RpcError:
            return None
        return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)

    def ready(self):
        wait_for(lambda: self.process.poll() is not None or self.health() == "SERVING")
        assert self.process.poll() is None, self.exit()
        return self

    def info(self):
        return self.stub.GetEngineInfo(engine_pb2.GetEngineInfoRequest(), timeout=TIMEOUT)

    def has_loaded(self):
        """Which it may have without being healthy."""
        with suppress(grpc.RpcError):
            return self.info()

    def wait_until_idle(self):
        wait_for(lambda: (info := self.info()).running + info.waiting + info.used_pages == 0)

    def loop_process(self):
        return wait_for(psutil.Process(self.process.pid).children)[0]

    def exit(self):
        """Waits until every process of the service is gone. Returns the status and stderr."""
        _, errors = self.process.communicate(timeout=TIMEOUT)
        return self.process.returncode, errors

    def call(self, *commands, **options):
        return Call(self.stub, **options).send(*commands)


class Call:
    """One GenerateTokens stream, with each request's outputs joined."""

    def __init__(self, stub, **options):
        self._requests = queue.SimpleQueue()
        self.rpc = stub.GenerateTokens(iter(self._requests.get, None), timeout=TIMEOUT, **options)
        self.rpc.add_callback(lambda: self._requests.put(None))
        self.outputs = defaultdict(engine_pb2.Output)

    def send(self, *commands):
        self._requests.put(engine_pb2.GenerateTokensRequest(commands=commands))
        return self

    def read_until(self, condition):
        while not condition():
            self._take(next(self.rpc))
        return self

    def read_tokens(self, request_id, count):
        return self.read_until(lambda: len(self.outputs[request_id].token_ids) >= count)

    def read_end(self, request_id):
        self.read_until(lambda: self.outputs[request_id].HasField("end"))
        return self.outputs[request_id]

    def finish(self):
        """Closes the sending side and reads the rest."""
        self._requests.put(None)
        for response in self.rpc:
            self._take(response)
        return self.outputs

    def status(self):
        """Reads until the server ends the call."""
        try:
            for response in self.rpc:
                self._take(response)
        except grpc.RpcError:
            pass
        return self.rpc.code()

    def _take(self, response):
        for output in response.outputs:
            assert not self.outputs[output.request_id].HasField("end"), "output after the end"
            self.outputs[output.request_id].MergeFrom(output)
