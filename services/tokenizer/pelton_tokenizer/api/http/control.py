"""The routes that change what is served, with the names and bodies that trainers send."""

from typing import Annotated

from google.protobuf.message import Message
from pydantic import Field

from pelton.controls import PAUSE_MODES
from pelton.v1 import engine_pb2
from pelton_tokenizer.api.http.body import Body, JsonObject
from pelton_tokenizer.api.http.exchange import Exchange, HttpError
from pelton_tokenizer.engine_client.link import EngineLink
from pelton_tokenizer.limits import MAX_CONTROL_BYTES
from pelton_tokenizer.options import TokenizerOptions

Name = Annotated[str, Field(min_length=1)]


class UpdateBody(Body):
    weight_dir: Name
    weights_version: Annotated[int, Field(ge=0, lt=2**64)] | None = None


class UnloadBody(Body):
    lora_name: Name


class LoadBody(UnloadBody):
    lora_path: Name
    load_inplace: bool = False


class PauseBody(Body):
    mode: str = "keep"


class ControlRoutes:
    def __init__(self, link: EngineLink, options: TokenizerOptions) -> None:
        self._link = link
        self._options = options

    async def update_weights(self, exchange: Exchange) -> None:
        body = UpdateBody.parse(await exchange.read_body(MAX_CONTROL_BYTES))
        await self._change(exchange, engine_pb2.UpdateWeightsRequest(**body.model_dump()))

    async def load_adapter(self, exchange: Exchange) -> None:
        body = LoadBody.parse(await exchange.read_body(MAX_CONTROL_BYTES))
        request = engine_pb2.LoadAdapterRequest(
            name=body.lora_name, folder=body.lora_path, replace=body.load_inplace
        )
        await self._change(exchange, request)

    async def unload_adapter(self, exchange: Exchange) -> None:
        body = UnloadBody.parse(await exchange.read_body(MAX_CONTROL_BYTES))
        await self._change(exchange, engine_pb2.UnloadAdapterRequest(name=body.lora_name))

    async def pause(self, exchange: Exchange) -> None:
        body = PauseBody.parse(await exchange.read_body(MAX_CONTROL_BYTES) or b"{}")
        waits = exchange.query.get("wait_for_inflight_requests", "").lower() in ("1", "true")
        mode = "wait" if waits else exchange.query.get("mode", body.mode)
        if mode not in PAUSE_MODES:
            modes = ", ".join(PAUSE_MODES)
            raise HttpError(f"mode is {mode[:40]!r}, but must be one of {modes}", param="mode")
        await self._change(exchange, engine_pb2.PauseRequest(mode=PAUSE_MODES[mode]))

    async def resume(self, exchange: Exchange) -> None:
        await self._change(exchange, engine_pb2.ResumeRequest())

    async def show_server(self, exchange: Exchange) -> None:
        info = await self._link.relay(engine_pb2.GetEngineInfoRequest())
        await exchange.send_json(_state(info) | {"vllm_config": self._as_vllm_config(info)})

    async def _change(self, exchange: Exchange, request: Message) -> None:
        await exchange.send_json(_state((await self._link.relay(request)).info))

    def _as_vllm_config(self, info: engine_pb2.GetEngineInfoResponse) -> JsonObject:
        """What trainers read of it, to choose how to send their weights."""
        is_raw = self._options.default_logprobs == "raw"
        lora = {"max_loras": info.max_adapters, "max_lora_rank": info.max_adapter_rank}
        return {
            "model_config": {
                "model": self._options.model_name,
                "dtype": f"torch.{info.dtype.partition(' ')[0]}",
                "max_model_len": info.max_context,
                "logprobs_mode": "raw_logprobs" if is_raw else "processed_logprobs",
            },
            "parallel_config": {"data_parallel_size": 1},
            "lora_config": lora if info.max_adapters else None,
        }


def _state(info: engine_pb2.GetEngineInfoResponse) -> JsonObject:
    return {
        "weights_version": info.weights_version,
        "system_fingerprint": info.fingerprint,
        "adapters": [adapter.name for adapter in info.adapters],
        "state": info.state,
        "paused": info.paused,
        "takes_updates": info.takes_updates,
        "not_restored": info.not_restored[:],
    }
