"""The calls that change what a server serves. All but `info` need its --weights-root."""

import os
from typing import Generic, Literal, TypeVar, cast

from google.protobuf.message import Message

from pelton.v1 import engine_pb2

Info = engine_pb2.GetEngineInfoResponse
Folder = str | os.PathLike[str]  # on the server; a relative one starts from --weights-root
R = TypeVar("R")

PAUSE_MODES = {
    "keep": engine_pb2.PAUSE_MODE_KEEP,
    "wait": engine_pb2.PAUSE_MODE_WAIT,
    "abort": engine_pb2.PAUSE_MODE_ABORT,
}


class Controls(Generic[R]):
    """Each call gives the engine's Info as it is afterwards. One that fails changes nothing."""

    def info(self) -> R:
        return self._control("GetEngineInfo", engine_pb2.GetEngineInfoRequest())

    def update_weights(self, folder: Folder, *, version: int | None = None) -> R:
        """Serve this checkpoint, once the requests that are running have finished."""
        request = engine_pb2.UpdateWeightsRequest(
            weight_dir=os.fspath(folder), weights_version=version
        )
        return self._control("UpdateWeights", request)

    def load_adapter(self, name: str, folder: Folder, *, replace: bool = False) -> R:
        """Requests then choose it with `adapter=name`."""
        request = engine_pb2.LoadAdapterRequest(
            name=name, folder=os.fspath(folder), replace=replace
        )
        return self._control("LoadAdapter", request)

    def unload_adapter(self, name: str) -> R:
        return self._control("UnloadAdapter", engine_pb2.UnloadAdapterRequest(name=name))

    def pause(self, mode: Literal["keep", "wait", "abort"] = "keep") -> R:
        """New requests wait. Those that are running stand still, are waited for, or fail."""
        if mode not in PAUSE_MODES:
            raise ValueError(f"mode is {mode!r}, but must be keep, wait or abort")
        return self._control("Pause", engine_pb2.PauseRequest(mode=PAUSE_MODES[mode]))

    def resume(self) -> R:
        return self._control("Resume", engine_pb2.ResumeRequest())

    def _control(self, method: str, request: Message) -> R:
        raise NotImplementedError


def info_in(response: Message) -> Info:
    return cast(Info, getattr(response, "info", response))
