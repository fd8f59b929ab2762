// The TextMate grammar, under the tokenizer that VS Code itself uses.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { test } from "node:test";
import oniguruma from "vscode-oniguruma";
import textmate from "vscode-textmate";
import { startEditor } from "./editor.mjs";

await oniguruma.loadWASM(readFileSync(createRequire(import.meta.url).resolve("vscode-oniguruma/release/onig.wasm")));
const read = (path) => readFileSync(new URL(`../../editors/${path}`, import.meta.url), "utf8");
const registry = new textmate.Registry({
  onigLib: Promise.resolve(oniguruma),
  loadGrammar: async () => JSON.parse(read("vscode/msccl.tmLanguage.json")),
});
const grammar = await registry.loadGrammar("source.msccl");

/** The first two parts of the innermost scope at the `|`. */
function scopeAt(marked) {
  const { tokens } = grammar.tokenizeLine(marked.replace("|", ""), textmate.INITIAL);
  return tokens.find((it) => it.endIndex > marked.indexOf("|")).scopes.at(-1).split(".").slice(0, 2).join(".");
}

test("each kind of word has its scope", () => {
  for (const [marked, scope] of [
    ["algorithm |ring(ranks = 8): allreduce {", "entity.name"],
    ["algorithm ring(ranks = 8): |allreduce {", "support.type"],
    ["for r in 0..8 { |channel r", "keyword.other"],
    ["for r in 0..|ranks {", "source.msccl"],
    ["    |block = |input[0]", "source.msccl"],
    ["for r in 0..ranks |by 2 {", "keyword.control"],
    ["let |by = 2", "source.msccl"],
    ["let n = 2 |** k", "keyword.operator"],
    ["protocol |LL128", "constant.language"],
    ["sizes 1K..=|4M", "constant.numeric"],
    ['require a, "# |{a}"', "constant.other"],
    ['a = b # "|for', "comment.line"],
  ]) assert.equal(scopeAt(marked), scope, marked);
});

test("both editors colour every word that the server knows", async (t) => {
  const editor = await startEditor(t, { "a.msccl": " " });
  await editor.open("a.msccl");
  const words = await editor.ask("completion", "a.msccl", " |");
  assert.ok(words.length > 30);
  for (const { label, kind, detail } of words) {
    assert.match(scopeAt(detail.replace(new RegExp(`\\b${label}\\b`), "|$&")), /^(keyword|storage|support|variable)/, label);
    const isFunction = kind === 3;
    assert.ok(isFunction || new RegExp(`\\b${label}\\b`).test(read("nvim/syntax/msccl.vim")), label);
  }
});
