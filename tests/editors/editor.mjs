// An editor for the tests, on the protocol library that VS Code itself uses.

import { spawn } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, readdirSync, realpathSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { pathToFileURL } from "node:url";
import protocol from "vscode-languageserver-protocol/node.js";
import { TextDocument } from "vscode-languageserver-textdocument";

/** Starts `msccl lsp` in a new folder that holds `files`, and ends it with the test. */
export async function startEditor(test, files, settings = null) {
  // Addresses must escape the space and the accent.
  const folder = realpathSync(mkdtempSync(join(tmpdir(), "msccl é ")));
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), text);
  }
  const editor = new Editor(folder);
  test.after(async () => {
    editor.server.stdin.end();
    await editor.ended;
    editor.connection.dispose();
    rmSync(folder, { recursive: true });
  });
  await editor.connection.sendRequest("initialize", {
    processId: process.pid,
    rootUri: editor.uri(""),
    capabilities: { workspace: { inlayHint: { refreshSupport: true } } },
    initializationOptions: settings,
  });
  await editor.connection.sendNotification("initialized", {});
  return editor;
}

class Editor {
  documents = new Map();
  /** Every `publishDiagnostics` so far. */
  published = [];
  news = new EventEmitter();

  constructor(folder) {
    this.folder = folder;
    this.server = spawn("msccl", ["lsp", "--stdio"], { stdio: ["pipe", "pipe", "inherit"] });
    this.ended = once(this.server, "exit");
    this.connection = protocol.createProtocolConnection(this.server.stdout, this.server.stdin);
    this.connection.onNotification("textDocument/publishDiagnostics", (params) => {
      this.published.push(params);
      this.news.emit("any");
    });
    this.connection.onRequest("workspace/inlayHint/refresh", () => void this.news.emit("any"));
    this.connection.listen();
  }

  uri = (name) => pathToFileURL(join(this.folder, name)).href;
  text = (name) => this.documents.get(name)?.getText() ?? readFileSync(join(this.folder, name), "utf8");

  open(name) {
    const [uri, languageId, text] = [this.uri(name), name.split(".").pop(), this.text(name)];
    this.documents.set(name, TextDocument.create(uri, languageId, 1, text));
    return this.connection.sendNotification("textDocument/didOpen", { textDocument: { uri, languageId, version: 1, text } });
  }

  /** The place of the `|` in `marked`, which is otherwise a piece of the file. */
  at(name, marked) {
    const start = this.text(name).indexOf(marked.replace("|", ""));
    if (start < 0) throw new Error(`${name} lacks ${marked}`);
    return this.documents.get(name).positionAt(start + marked.indexOf("|"));
  }

  /** Types `text` over the first `old`, without saving. */
  replace(name, old, text) {
    const document = this.documents.get(name);
    const contentChanges = [{ range: { start: this.at(name, `|${old}`), end: this.at(name, `${old}|`) }, text }];
    TextDocument.update(document, contentChanges, document.version + 1);
    const textDocument = { uri: document.uri, version: document.version };
    return this.connection.sendNotification("textDocument/didChange", { textDocument, contentChanges });
  }

  ask(method, name, marked, more = {}) {
    const position = marked && this.at(name, marked);
    return this.connection.sendRequest(`textDocument/${method}`, { textDocument: { uri: this.uri(name) }, position, ...more });
  }

  edited = (name, edits) => TextDocument.applyEdits(TextDocument.create("", "", 0, this.text(name)), edits);

  /** Asks again at each message from the server, until the answer is neither undefined nor false. */
  async until(answer) {
    for (;;) {
      const news = once(this.news, "any");
      const found = await answer();
      if (found) return found;
      await news;
    }
  }

  /** The diagnostics of the file's latest text, once there are `count` of them. */
  diagnostics(name, count) {
    return this.until(() => {
      const last = this.published.findLast((it) => it.uri === this.uri(name));
      return last?.version === this.documents.get(name).version && last.diagnostics.length === count && last.diagnostics;
    });
  }

  /** The hints by line, counted from 1. Their coming means that the file is proved. */
  hints(name) {
    const range = { start: { line: 0, character: 0 }, end: { line: 9999, character: 0 } };
    return this.until(async () => {
      const hints = await this.ask("inlayHint", name, undefined, { range });
      return hints.length > 0 && Object.fromEntries(hints.map((it) => [it.position.line + 1, it.label]));
    });
  }

  /** The process ids of the server's children. */
  provers() {
    const parentOf = (id) => {
      try {
        return Number(readFileSync(`/proc/${id}/stat`, "utf8").split(") ").pop().split(" ")[1]);
      } catch {
        return undefined;
      }
    };
    return readdirSync("/proc").filter((id) => /^\d+$/.test(id) && parentOf(id) === this.server.pid);
  }
}
