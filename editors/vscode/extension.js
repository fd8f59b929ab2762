const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const settings = workspace.getConfiguration("msccl");
  client = new LanguageClient("msccl", { command: settings.get("path"), args: ["lsp"] }, {
    documentSelector: [{ language: "msccl" }, { language: "xml", scheme: "file" }],
    initializationOptions: () => workspace.getConfiguration("msccl"),
    synchronize: { configurationSection: "msccl", fileEvents: workspace.createFileSystemWatcher("**/*.msccl") },
  });
  return client.start();
};

exports.deactivate = () => client?.stop();
