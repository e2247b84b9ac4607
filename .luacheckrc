std = "luajit"
max_line_length = 120
exclude_files = { "build" }
files["spec"] = { std = "+busted" }

-- See lua/internal/entries.lua. `next` may stand where nothing is compiled.
files["lua"] = { not_globals = { "pairs", "next" } }
files["lua/internal/entries.lua"] = { read_globals = { "next" } }
for _, uncompiled in ipairs({
  "internal/format",
  "graph/build",
  "graph/init",
  "testing/cases",
  "modes/ops_used",
  "wrappers/named/names",
}) do
  files["lua/" .. uncompiled .. ".lua"] = { read_globals = { "next" } }
end
