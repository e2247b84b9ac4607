--- The loops of generated C that fused ops can run as; see src/graph/generated.h.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")

local loops = {}

--- Compiles the loops that have run so far, if there is a compiler, and waits for that.
---@return integer generated how many now run as generated C
---@return integer used how many there are
function loops.wait_for_loops()
  local used, generated = native.wait_for_loops()
  return generated, used
end

--- Writes the loops that have run so far as the C source of a native library.
---@param path string
function loops.save_loops(path)
  errors.check(type(path) == "string" and not path:find("%z"), "save_loops", "the path", "the name of a file", path)
  local source = native.loops_source()
  require("moth.io.file_errors").about("save_loops: " .. path, function()
    require("moth.io.streams").replacing(path, function(output) output.write(source, #source) end)
  end)
end

return loops
