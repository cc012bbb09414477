// All the work is done by the `bitline` command. This only starts it, and never through a shell.
const execFile = require("util").promisify(require("child_process").execFile);
const path = require("path");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

function setting(name, folder) {
  return vscode.workspace.getConfiguration("bitline", folder).get(name);
}

function currentFolder() {
  const file = vscode.window.activeTextEditor?.document.uri;
  const home = file && vscode.workspace.getWorkspaceFolder(file);
  return home ?? vscode.workspace.workspaceFolders?.[0];
}

// Runs bitline in a terminal, and resolves to whether it succeeded.
async function runTask(name, args, folder) {
  const process = new vscode.ProcessExecution(setting("path"), args, { cwd: folder.uri.fsPath });
  const task = new vscode.Task({ type: "process" }, folder, name, "bitline", process);
  const execution = await vscode.tasks.executeTask(task);
  return new Promise((resolve) => {
    const listener = vscode.tasks.onDidEndTaskProcess((event) => {
      if (event.execution !== execution) return;
      listener.dispose();
      resolve(event.exitCode === 0);
    });
  });
}

async function runConfigured(name) {
  const folder = currentFolder();
  if (!folder) return vscode.window.showErrorMessage("Open a project's folder first.");
  await vscode.workspace.saveAll();
  const args = setting(name, folder);
  const succeeded = await runTask(name, args, folder);
  const flag = args.findIndex((word) => word === "-o" || word === "--output");
  if (succeeded && name === "report" && flag >= 0) {
    await vscode.env.openExternal(vscode.Uri.file(path.resolve(folder.uri.fsPath, args[flag + 1])));
  }
}

async function newProject() {
  const kind = await vscode.window.showQuickPick(["vision", "audio", "language"]);
  const target = kind && (await vscode.window.showSaveDialog({ title: "The new project's folder" }));
  if (!target) return;
  // A task needs an open folder, and there may be none yet.
  try {
    await execFile(setting("path"), ["new", "project", target.fsPath, "--from", kind]);
  } catch (error) {
    return vscode.window.showErrorMessage(error.stderr || error.message);
  }
  await vscode.commands.executeCommand("vscode.openFolder", target);
}

async function startServer(watcher) {
  await client?.stop().catch(() => {});
  // The server tells Bitline's files from others by their content.
  const files = { scheme: "file", pattern: "**/*.{toml,json,s,asm}" };
  client = new LanguageClient(
    "bitline",
    "Bitline",
    { command: setting("path"), args: ["lsp"] },
    { documentSelector: [{ language: "bitline" }, files], synchronize: { fileEvents: watcher } },
  );
  await client.start().catch(() =>
    vscode.window.showErrorMessage(
      "Cannot start `bitline lsp`. Install bitline[studio], and check the setting bitline.path.",
    ),
  );
}

function activate(context) {
  const watcher = vscode.workspace.createFileSystemWatcher("**/*.{blp,toml}");
  context.subscriptions.push(
    watcher,
    vscode.commands.registerCommand("bitline.newProject", newProject),
    ...["compile", "run", "report"].map((name) =>
      vscode.commands.registerCommand(`bitline.${name}`, () => runConfigured(name)),
    ),
    vscode.debug.registerDebugAdapterDescriptorFactory("bitline", {
      createDebugAdapterDescriptor: ({ workspaceFolder }) =>
        new vscode.DebugAdapterExecutable(setting("path"), ["dap"], {
          cwd: workspaceFolder?.uri.fsPath,
        }),
    }),
    vscode.workspace.onDidChangeConfiguration(
      (event) => event.affectsConfiguration("bitline.path") && startServer(watcher),
    ),
  );
  return startServer(watcher);
}

module.exports = { activate, deactivate: () => client?.stop() };
