// Activates the extension in a mock of VS Code, runs each command, and prints what it started:
// node activate.js EXTENSION BITLINE NEW_PROJECT
const fs = require("fs");
const Module = require("module");

const [extension, command, target] = process.argv.slice(2);
const folder = { uri: { fsPath: target } };
const seen = { tasks: [], opened: [] };
const commands = {};
const settings = () => JSON.parse(fs.readFileSync(`${target}/.vscode/settings.json`));
function Started(command, args, options) {
  Object.assign(this, { command, args, cwd: options.cwd });
}

let running;
const vscode = {
  ProcessExecution: Started,
  DebugAdapterExecutable: Started,
  Task: function (...parts) {
    this.execution = parts.at(-1);
  },
  Uri: { file: (path) => path },
  env: { openExternal: (path) => seen.opened.push(path) },
  commands: {
    registerCommand: (name, run) => (commands[name] = run),
    executeCommand: (_, uri) => seen.opened.push(uri.fsPath),
  },
  debug: {
    registerDebugAdapterDescriptorFactory: (_, factory) =>
      (seen.adapter = factory.createDebugAdapterDescriptor({ workspaceFolder: folder })),
  },
  tasks: {
    executeTask: async (task) => seen.tasks.push(task.execution) && (running = { task }),
    onDidEndTaskProcess: (listener) => {
      setImmediate(listener, { execution: running, exitCode: 0 });
      return { dispose() {} };
    },
  },
  window: {
    showQuickPick: async () => "audio",
    showSaveDialog: async () => folder.uri,
    showErrorMessage: (text) => (seen.error = text),
  },
  workspace: {
    workspaceFolders: [folder],
    getConfiguration: () => ({ get: (key) => (key === "path" ? command : settings()[`bitline.${key}`]) }),
    createFileSystemWatcher() {},
    onDidChangeConfiguration() {},
    saveAll() {},
  },
};
function LanguageClient(_id, _name, server) {
  this.start = async () => (seen.server = server);
}

const mocks = { vscode, "vscode-languageclient/node": { LanguageClient } };
const load = Module._load;
Module._load = (name, ...rest) => mocks[name] ?? load(name, ...rest);

async function main() {
  await require(extension).activate({ subscriptions: [] });
  for (const { command } of require(`${extension}/package.json`).contributes.commands) {
    await commands[command]();
  }
  console.log(JSON.stringify(seen));
}

main();
