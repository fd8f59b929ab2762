vim.filetype.add({ extension = { msccl = "msccl" } })
