--- Writes the files of the manual that follow from other files.
--- usage: build/moth tools/reference.lua [FOLDER], in the project's root. The files go under FOLDER, by default there.
local ops = require("reference.ops")

for path, make in pairs({
  ["docs/ops.md"] = ops.page,
  ["annotations/ops.lua"] = ops.annotations,
  ["docs/header.md"] = require("reference.header"),
  ["docs/speed.svg"] = require("reference.chart"),
}) do
  local text, file = make(), assert(io.open((arg[1] or ".") .. "/" .. path, "w"))
  assert(file:write(text))
  assert(file:close())
end
