return {
  cmd = { "msccl", "lsp" },
  filetypes = { "msccl", "xml" },
  root_markers = { ".git" },
}
