"""The loop's side of the control plane."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from pelton_engine.core.checker import InvalidRequest
from pelton_engine.core.served import ControlCommand, Served
from pelton_engine.service.pipe import Answer, Ask, Check, Commit, Discard, Progress

if TYPE_CHECKING:
    from pelton_engine.control import Checked, Control


class Errands:
    def __init__(self, control: "Control", send: Callable[[object], None]) -> None:
        self._control = control
        self._send = send
        self._checked: Checked | None = None

    def run(self, ask: Ask) -> None:
        """Any error but a refusal ends the process, since the weights may be half written."""
        ticket, errand = ask
        if isinstance(errand, Check):
            threading.Thread(target=self._check, args=(ticket, errand.command), daemon=True).start()
            return
        try:
            self._send(Answer(ticket, self._carry_out(errand)))
        except InvalidRequest as error:
            self._send(Answer(ticket, error))

    def _carry_out(self, errand: Commit | Discard | ControlCommand) -> Served:
        if isinstance(errand, Commit):
            assert self._checked
            return self._control.commit(self._checked)
        if isinstance(errand, Discard):
            self._checked = None
            return self._control.served
        return self._control.apply(errand)

    def _check(self, ticket: int, command: ControlCommand) -> None:
        outcome: Served | InvalidRequest
        try:
            self._checked = self._control.check(command, lambda: self._send(Progress()))
            outcome = self._checked.served
        except InvalidRequest as error:
            outcome = error
        except Exception as error:  # nothing has been written, so no file need end the engine
            outcome = InvalidRequest(f"the files cannot be read: {type(error).__name__}: {error}")
        self._send(Answer(ticket, outcome))
