"""Clients that speak to `bitline lsp` and `dap` as an editor does, and share no code with them."""

import json
import queue
import re
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

TIMEOUT_S = 300  # the first check of a race may have to compile the virtual chip's kernels


class Client:
    def __init__(self, *words, env=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-m", "bitline", *words], env=env, **pipes)
        self.numbers = count(1)
        self.unread = []
        self._arriving = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        """Anything on standard output that is no message ends the conversation."""
        stream = self.process.stdout
        while head := re.fullmatch(rb"Content-Length: (\d+)\r\n", line := stream.readline()):
            while stream.readline().strip():
                pass
            self._arriving.put(json.loads(stream.read(int(head[1]))))
        self._arriving.put(line)

    def send(self, message):
        data = json.dumps(message).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
        self.process.stdin.flush()

    def wait(self, is_wanted):
        while not (found := next(filter(is_wanted, self.unread), None)):
            self.unread.append(self._arriving.get(timeout=TIMEOUT_S))
            assert isinstance(self.unread[-1], dict), self.unread
        self.unread.remove(found)
        return found

    def close(self):
        self.process.stdin.close()
        return self.process.wait(TIMEOUT_S)


class Editor(Client):
    def __init__(self, env=None):
        super().__init__("lsp", env=env)
        self.request("initialize", processId=None, rootUri=None, capabilities={})
        self.notify("initialized")

    def notify(self, method, **params):
        self.send({"jsonrpc": "2.0", "method": method, "params": params})

    def request(self, method, **params):
        number = next(self.numbers)
        self.send({"jsonrpc": "2.0", "id": number, "method": method, "params": params or None})
        response = self.wait(lambda x: x.get("id") == number)
        assert "error" not in response, response
        return response["result"]

    def diagnostics(self, path, version):
        wanted = {"uri": Path(path).as_uri(), "version": version}.items()
        return self.wait(lambda x: wanted <= x.get("params", {}).items())["params"]["diagnostics"]

    def open(self, path, text):
        """Open a text that is on no disk, and return its diagnostics."""
        self.version = next(self.numbers)
        item = {"uri": Path(path).as_uri(), "languageId": "", "version": self.version, "text": text}
        self.notify("textDocument/didOpen", textDocument=item)
        return self.diagnostics(path, self.version)

    def type(self, path, start, end, text):
        version = next(self.numbers)
        ends = {k: {"line": x[0], "character": x[1]} for k, x in (("start", start), ("end", end))}
        self.notify(
            "textDocument/didChange",
            textDocument={"uri": Path(path).as_uri(), "version": version},
            contentChanges=[{"range": ends, "text": text}],
        )
        return self.diagnostics(path, version)

    def ask(self, what, path, line, column):
        place = {"line": line, "character": column}
        more = {"context": {"includeDeclaration": True}} if what == "references" else {}
        document = {"uri": Path(path).as_uri()}
        return self.request(f"textDocument/{what}", textDocument=document, position=place, **more)

    def hover(self, path, line, column):
        return self.ask("hover", path, line, column)["contents"]["value"]

    def complete(self, path, text):
        """Return what is offered at the end of a text, by label."""
        self.open(path, text)
        *above, last = text.split("\n")
        return {x["label"]: x for x in self.ask("completion", path, len(above), len(last))["items"]}


class Debugging(Client):
    def __init__(self):
        super().__init__("dap")
        self.capabilities = self.request("initialize", adapterID="bitline")
        self.event("initialized")

    def response(self, command, **arguments):
        number = next(self.numbers)
        self.send({"seq": number, "type": "request", "command": command, "arguments": arguments})
        return self.wait(lambda x: x.get("request_seq") == number)

    def request(self, command, **arguments):
        response = self.response(command, **arguments)
        assert response["success"], response
        return response["body"]

    def event(self, *names):
        return self.wait(lambda x: x.get("event") in names)["body"]

    def go(self, command, **arguments):
        """Run, and return the stop with its thread's frame."""
        self.request(command, **arguments)
        stop = self.event("stopped", "terminated")
        (self.frame,) = self.request("stackTrace", threadId=stop["threadId"])["stackFrames"]
        return stop

    def children(self, variable, **part):
        found = self.request("variables", variablesReference=variable["variablesReference"], **part)
        return {x["name"]: x for x in found["variables"]}

    def scope(self, name):
        scopes = self.request("scopes", frameId=self.frame["id"])["scopes"]
        return self.children(next(x for x in scopes if x["name"] == name))

    def array(self, variable):
        if not variable["variablesReference"]:
            return float(variable["value"].replace("--", "nan"))
        return [self.array(x) for x in self.children(variable).values()]
