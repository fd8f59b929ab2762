-- Sets Neovim up with the lines of docs/editors.md, and edits a schedule in it.
-- Run from the repository's root: nvim --clean --headless -l tests/editors/neovim.lua

local manual = table.concat(vim.fn.readfile("docs/editors.md"), "\n")
local setup = manual:match("```lua\n(.-)```"):gsub("/path/to/msccl", vim.fn.getcwd())
assert(load(setup))()
-- Neovim does this itself after it has read its configuration.
vim.cmd("filetype plugin on | syntax on | runtime! ftdetect/*.lua")

local function eventually(what, holds)
  assert(vim.wait(300000, holds, 20), "never saw " .. what)
end

local function go_to(pattern)
  vim.cmd("normal! gg")
  assert(vim.fn.search(pattern, "c") > 0, pattern)
end

local file = vim.fn.tempname() .. ".msccl"
local original = vim.fn.readfile("algorithms/builtins/allgather_ring.msccl")
vim.fn.writefile(original, file)
vim.cmd.edit(file)
eventually("the predicted time", function()
  return vim.iter(vim.lsp.inlay_hint.get({ bufnr = 0 })):any(function(hint)
    return hint.inlay_hint.label:find("µs for 64M bytes on dgx-a100", 1, true)
  end)
end)

vim.fn.append(4, "channel  0 # first")
for pattern, group in pairs({
  algorithm = "mscclKeyword", [": \\zsallgather"] = "mscclCollective", channel = "mscclSetting",
  ["0\\.\\.\\zsranks"] = "", pass_along = "mscclFunction", first = "mscclComment", ["8)"] = "mscclNumber",
}) do
  go_to(pattern)
  local found = vim.fn.synIDattr(vim.fn.synID(vim.fn.line("."), vim.fn.col("."), 1), "name")
  assert(found == group, pattern .. " is " .. found)
end

vim.lsp.buf.format({ timeout_ms = 300000 })
assert(vim.fn.getline(5) == "    channel 0 # first", vim.fn.getline(5))

go_to("for \\zsr")
vim.lsp.buf.rename("me")
eventually("the new name", function() return vim.fn.getline(7) == "        output[me][me] = input[me]" end)

vim.fn.setline(7, "        output[me][me] = input[0]")
eventually("the wrong result", function()
  local found = vim.diagnostic.get(0)[1]
  return found and found.code == "msccl::wrong_result" and found.lnum == 6
end)

go_to("pass_along")
vim.o.hidden = true
vim.lsp.buf.definition()
eventually("the library", function() return vim.startswith(vim.fn.getline("."), "procedure pass_along(") end)
print("Neovim: ok\n")
