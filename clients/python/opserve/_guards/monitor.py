"""Uses `sys.monitoring` to pass each instruction of the user's code to the active recorders."""

import contextlib
import dis
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opserve._guards.bytecode import select_instructions
from opserve._guards.interpreter import FrameInterpreter
from opserve._guards.readers import Reader, is_library_module
from opserve._guards.recorder import Recorder
from opserve_core.errors import Error

_EVENTS = sys.monitoring.events
# The ids that are not reserved for debuggers, coverage, profilers or optimizers come first.
_TOOL_IDS = (4, 3, 5, 2)
# These modules and the code that they call, such as a log handler or an HTTP client, are
# assumed not to affect the result.
_SIDE_EFFECT_MODULES = (
    *("importlib.", "opserve._client.", "opserve_core.", "logging.", "warnings.", "_py_warnings."),
    *("ipykernel.", "loguru.", "rich.", "structlog.", "tqdm."),
)
_ENTRY_MODULE = "opserve._transforms.jit"


@dataclass
class _Session:
    """The `recorder` of one call, and an interpreter for each of its frames that is monitored."""

    recorder: Recorder
    interpreters: dict[types.FrameType, FrameInterpreter] = field(default_factory=dict)
    has_events: bool = False


_sessions: ContextVar[tuple[_Session, ...]] = ContextVar("sessions", default=())


class _Monitor:
    """Enables events while any thread is recording."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._tool_id = -1
        self._session_count = 0
        # The instructions of each instrumented code object, by its id and their offsets.
        self._instructions: dict[int, tuple[types.CodeType, dict[int, dis.Instruction]]] = {}

    def __enter__(self) -> None:
        with self._lock:
            if self._tool_id < 0:
                self._register_tool()
            self._session_count += 1
            sys.monitoring.set_events(self._tool_id, _EVENTS.PY_START | _EVENTS.PY_RESUME)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._session_count -= 1
            if self._session_count == 0:
                sys.monitoring.set_events(self._tool_id, 0)
                while self._instructions:
                    code = self._instructions.popitem()[1][0]
                    sys.monitoring.set_local_events(self._tool_id, code, 0)

    def _register_tool(self) -> None:
        tool_id = next((i for i in _TOOL_IDS if sys.monitoring.get_tool(i) is None), None)
        if tool_id is None:
            raise Error("unavailable", f"jit: the sys.monitoring tool ids {_TOOL_IDS} are in use")
        sys.monitoring.use_tool_id(tool_id, "opserve")
        sys.monitoring.register_callback(tool_id, _EVENTS.PY_START, self._enter_frame)
        sys.monitoring.register_callback(tool_id, _EVENTS.PY_RESUME, self._enter_frame)
        sys.monitoring.register_callback(tool_id, _EVENTS.INSTRUCTION, self._execute_instruction)
        self._tool_id = tool_id

    def _enter_frame(self, code: types.CodeType, _: int) -> object:
        frame, sessions = sys._getframe(1), _sessions.get()
        if code is _emit_event.__code__:
            sessions[-1].has_events = True
        elif is_library_module(frame.f_globals.get("__name__")):
            return sys.monitoring.DISABLE
        elif sessions and not _is_side_effect(frame):
            with self._lock:
                if id(code) not in self._instructions:
                    self._instructions[id(code)] = code, select_instructions(code)
                    sys.monitoring.set_local_events(self._tool_id, code, _EVENTS.INSTRUCTION)
            for session in sessions:
                session.interpreters[frame] = FrameInterpreter(session.recorder, frame)
        return None

    def _execute_instruction(self, code: types.CodeType, offset: int) -> object:
        for session in _sessions.get():
            if interpreter := session.interpreters.get(frame := sys._getframe(1)):
                instruction = self._instructions[id(code)][1].get(offset)
                if instruction is None:
                    return sys.monitoring.DISABLE
                interpreter.execute(instruction)
                if instruction.opname in ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE"):
                    del session.interpreters[frame]
        return None


_monitor = _Monitor()


def _emit_event() -> None:
    """Do nothing. Python sends no event for this call if it is inside a debugger's callback."""


def _is_side_effect(frame: types.FrameType | None) -> bool:
    """Return whether one of `_SIDE_EFFECT_MODULES` is between the traced call and `frame`."""
    while frame and (module := frame.f_globals.get("__name__")) != _ENTRY_MODULE:
        if f"{module}.".startswith(_SIDE_EFFECT_MODULES):
            return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def record_reads(roots: Sequence[Any]) -> Iterator[Recorder]:
    """Record what the `with` block reads from `roots`, from globals and from closure variables."""
    session = _Session(Recorder(roots))
    session.recorder.consume_value(roots[0])
    token = _sessions.set((*_sessions.get(), session))
    try:
        with _monitor:
            _emit_event()
            session.recorder.is_volatile |= not session.has_events
            yield session.recorder
    finally:
        _sessions.reset(token)
        session.interpreters.clear()


def get_active_recorders() -> list[Recorder]:
    """Return the recorders of the jitted functions that this thread or task is tracing."""
    return [session.recorder for session in _sessions.get()]


def guard_read(owner: Any, reader: Reader, key: Any = None) -> None:
    """Guard `reader(owner, key)` and its contents, for a read by opserve's unmonitored code."""
    for recorder in get_active_recorders():
        recorder.consume_value(recorder.read_value(owner, reader, key))
