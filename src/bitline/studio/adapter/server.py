"""The Debug Adapter Protocol's requests. For `stackTrace`, the method is `on_stack_trace`."""

import re
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from bitline._base.files import read_text
from bitline.debugger import memory
from bitline.debugger.commands import COMMANDS, Debugger
from bitline.debugger.control import Breakpoint
from bitline.errors import BitlineError
from bitline.studio.adapter.breakpoints import Breakpoints, Maker, if_plain
from bitline.studio.adapter.launch import Launch, program_of, read_launch
from bitline.studio.adapter.session import Session
from bitline.studio.adapter.sources import Sources, step_at
from bitline.studio.adapter.wire import Message, Outbox, messages

_MAX_SCRIPT_BYTES = 1 << 20
_CAPABILITIES = (
    "ConfigurationDoneRequest",
    "FunctionBreakpoints",
    "DataBreakpoints",
    "EvaluateForHovers",
    "ExceptionInfoRequest",
    "TerminateRequest",
)


class _Adapter:
    def __init__(self, outbox: Outbox, open_debugger: Callable[..., Debugger]) -> None:
        self._outbox, self._open_debugger = outbox, open_debugger
        self._breakpoints = Breakpoints()
        self._launched: tuple[Launch, Session, Sources] | None = None
        self._is_configured = False
        self._first_line = self._first_column = 1
        # What a request starts runs after its response, since that may take long.
        self.then: Callable[[], None] | None = None

    def _need_launch(self) -> tuple[Launch, Session, Sources]:
        if self._launched is None:
            raise BitlineError("no program is launched")
        return self._launched

    @property
    def _session(self) -> Session:
        return self._need_launch()[1]

    @property
    def _unfinished(self) -> Session:
        if self._session.has_ended:
            raise BitlineError("the program has ended")
        return self._session

    @property
    def _sources(self) -> Sources:
        return self._need_launch()[2]

    def on_initialize(self, arguments: Message) -> Message:
        self._first_line = int(arguments.get("linesStartAt1", True))
        self._first_column = int(arguments.get("columnsStartAt1", True))
        self._outbox.event("initialized")
        return {f"supports{name}": True for name in _CAPABILITIES}

    def on_launch(self, arguments: Message) -> None:
        if self._launched:
            raise BitlineError("a program is launched already")
        launch = read_launch(arguments)
        flags = launch.model_dump(
            include={"sample", "ideal", "seed", "age", "order", "resize", "mean", "std"}
        )
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: self._outbox.say(f"warning: {text}")
            program = program_of(launch)
            debugger = self._open_debugger(program, launch.path(launch.input), **flags)
        session, listing = Session(debugger, self._outbox), debugger.listing
        session.ignores_faults = launch.no_debug
        script = read_text(launch.path(launch.script), _MAX_SCRIPT_BYTES) if launch.script else ""
        for line in script.splitlines():
            self._outbox.say(session.console(line))
        sources = Sources(
            launch.path(launch.program), program._binary.code, listing.lines, listing.line_of
        )
        self._launched = launch, session, sources
        for point in self._breakpoints.launched(session):
            self._outbox.event("breakpoint", reason="changed", breakpoint=point)
        self.then = self._start if self._is_configured else None

    def on_configuration_done(self, _: Message) -> None:
        self.then = self._start if self._launched and not self._is_configured else None
        self._is_configured = True

    def _start(self) -> None:
        launch, session, _ = self._need_launch()
        if launch.no_debug:
            session.debugger.control.breakpoints.clear()
        is_held = launch.stop_on_entry and not launch.no_debug
        session.run(session.stepper.position if is_held else None, "entry")

    def _replace(self, group: str, makers: list[Maker]) -> Message:
        return self._breakpoints.replace(group, makers, self._session if self._launched else None)

    def _at_line(self, described: Message, line: int) -> tuple[Breakpoint, Message]:
        source = self._sources.find(described)
        step = step_at(source, line + 1 - self._first_line)
        point = self._session.debugger.control.before_step(step, f"line {source.lines[step]}")
        return point, {
            "source": source.described,
            "line": source.lines[step] - 1 + self._first_line,
        }

    def on_set_breakpoints(self, arguments: Message) -> Message:
        source = arguments["source"]
        points = arguments.get("breakpoints") or [{"line": n} for n in arguments.get("lines") or ()]
        group = f"source {source.get('sourceReference') or source.get('path')}"
        makers = [if_plain(x, partial(self._at_line, source, x["line"])) for x in points]
        return self._replace(group, makers)

    def _place(self, step: int) -> Message:
        source = self._sources.shown
        return {"source": source.described, "line": source.lines[step] - 1 + self._first_line}

    def _at_layer(self, name: str) -> tuple[Breakpoint, Message]:
        point = self._session.debugger.control.before_layer(name)
        return point, self._place(self._session.stepper.steps[point.positions[0]])

    def on_set_function_breakpoints(self, arguments: Message) -> Message:
        makers = [if_plain(x, partial(self._at_layer, x["name"])) for x in arguments["breakpoints"]]
        return self._replace("layers", makers)

    def _at_write(self, name: str) -> tuple[Breakpoint, Message]:
        debugger = self._session.debugger
        buffer = debugger.values.buffers[debugger.values.named(name)[0]]
        return debugger.control.after_writes(memory.bytes_of(buffer), f"'{buffer.name}'"), {}

    def on_data_breakpoint_info(self, arguments: Message) -> Message:
        if (number := self._session.variables.number_of(arguments["name"])) is None:
            return {"dataId": None, "description": "only a whole buffer can be watched"}
        return {"dataId": f"b{number}", "description": arguments["name"], "accessTypes": ["write"]}

    def on_set_data_breakpoints(self, arguments: Message) -> Message:
        points = arguments["breakpoints"]
        makers = [if_plain(x, partial(self._at_write, x["dataId"])) for x in points]
        return self._replace("buffers", makers)

    def on_set_exception_breakpoints(self, _: Message) -> None:
        """A fault always stops."""

    def on_threads(self, _: Message) -> Message:
        queues = self._session.queues if self._launched else ()
        return {"threads": [{"id": n, "name": str(queue)} for n, queue in enumerate(queues, 1)]}

    def on_stack_trace(self, arguments: Message) -> Message:
        """A queue has one frame, which has its thread's number."""
        session, events = self._session, self._session.stepper.chip.events
        queue = session.queue_of(arguments["threadId"])
        first, stop = events.queue_start[queue : queue + 2]
        frames = []
        if first < stop:
            event = session.head(queue)
            name = (
                "finished"
                if event is None
                else session.debugger.listing.event(event).partition(", ")[2]
            )
            place = self._place(events.step[stop - 1 if event is None else event])
            frames.append({"id": queue + 1, "name": name, "column": self._first_column} | place)
        return {"stackFrames": frames[arguments.get("startFrame", 0) :], "totalFrames": len(frames)}

    def _position(self, frame: int) -> int | None:
        ahead = self._session.ahead(self._session.queue_of(frame))
        return int(ahead[0]) if len(ahead) else None

    def on_scopes(self, arguments: Message) -> Message:
        return {"scopes": self._session.variables.scopes(self._position(arguments["frameId"]))}

    def on_variables(self, arguments: Message) -> Message:
        start, count = arguments.get("start", 0), arguments.get("count")
        part = slice(start, start + count if count else None)
        return {
            "variables": self._session.variables.children(arguments["variablesReference"], part)
        }

    def on_source(self, _: Message) -> Message:
        return {"content": self._sources.text, "mimeType": "text/x-bitline"}

    def on_exception_info(self, _: Message) -> Message:
        if not (fault := self._session.fault):
            raise BitlineError("this stop is not at a fault")
        return {"exceptionId": "fault", "description": fault, "breakMode": "always"}

    def _variable(self, name: str, frame: int | None) -> Message | None:
        variables = self._session.variables
        if (number := variables.number_of(name)) is not None:
            return variables.buffer(number)
        position = self._position(frame) if frame else None
        known = variables.counters() + ([] if position is None else variables.instruction(position))
        return next((variable for variable in known if variable["name"] == name), None)

    def on_evaluate(self, arguments: Message) -> Message:
        """Give a variable, or what `print` shows. The console takes the debugger's commands too."""
        session, text = self._session, arguments["expression"].strip()
        if found := self._variable(text, arguments.get("frameId")):
            kept = {
                key: x for key, x in found.items() if key not in ("name", "value", "evaluateName")
            }
            return {"result": found["value"]} | kept
        word = text.partition(" ")[0]
        is_console = arguments.get("context", "repl") == "repl"
        is_command = word in ("print", "check") or (
            is_console and (word in COMMANDS or len(word) == 1)
        )
        before = session.stepper.position
        try:
            result = session.console(text if is_command else f"print {text}")
        finally:
            if word == "restart" and is_command:
                session.restart()
            if session.stepper.position != before:
                session.stop("step")
        if session.debugger.is_over:
            self._outbox.event("terminated")
        return {"result": result, "variablesReference": 0}

    def on_continue(self, _: Message) -> Message:
        self.then = self._unfinished.run
        return {"allThreadsContinued": True}

    def on_next(self, arguments: Message) -> None:
        session = self._unfinished
        self.then = partial(session.step_over, session.queue_of(arguments["threadId"]))

    def on_step_in(self, _: Message) -> None:
        self.then = partial(self._unfinished.run, self._session.stepper.position + 1)

    def on_step_out(self, arguments: Message) -> None:
        session = self._unfinished
        self.then = partial(session.step_out, session.queue_of(arguments["threadId"]))

    def on_pause(self, _: Message) -> None:
        """Requests are read only between runs, so the chip has come to its stop or its end."""
        raise BitlineError("a run cannot be paused: it goes on to a breakpoint, a fault or its end")

    def on_terminate(self, _: Message) -> None:
        self._outbox.event("terminated")

    def on_disconnect(self, _: Message) -> None:
        """`serve` ends after this."""


def _answer(adapter: _Adapter, request: Message) -> tuple[Message, str | None]:
    """Return the body of a response, and the reason if the request failed."""
    command = str(request.get("command"))
    handle = getattr(adapter, "on_" + re.sub("[A-Z]", r"_\g<0>", command).lower(), None)
    try:
        if handle is None:
            raise BitlineError(f"Bitline's debugger has no request '{command}'")
        return handle(request.get("arguments") or {}) or {}, None
    except BitlineError as error:
        reason = str(error)
    except Exception as error:  # one bad request must not end the session
        traceback.print_exc()
        reason = f"'{command}' has wrong arguments, or met a bug: {error!r}"
    shown = {"id": 1, "format": "{reason}", "variables": {"reason": reason}}
    return {"error": shown | {"showUser": command in ("launch", "pause")}}, reason


def serve(incoming: BinaryIO, outgoing: BinaryIO, open_debugger: Callable[..., Debugger]) -> None:
    """Answer an editor until it leaves. `open_debugger` takes a program, its input and flags."""
    outbox = Outbox(outgoing)
    adapter = _Adapter(outbox, open_debugger)
    for request in (x for x in messages(incoming) if x.get("type") == "request"):
        adapter.then = None
        outbox.respond(request, *_answer(adapter, request))
        outbox.flush()
        if request.get("command") == "disconnect":
            return
        if adapter.then:
            adapter.then()
            outbox.flush()
