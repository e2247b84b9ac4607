std = "luajit"
max_line_length = 120
exclude_files = { "build" }
files["spec"] = { std = "+busted" }
files["lua"] = { not_globals = { "pairs" } } -- see lua/internal/entries.lua
files["lua/internal/entries.lua"] = { read_globals = { "pairs" } }
