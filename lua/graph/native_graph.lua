--- Graphs as native code runs them (src/graph). A description is plain data: its values are numbered from 1, the
--- inputs first, then the constants, then the results of each step.
---
--- A run offers each step to the recorder (src/graph/recorder.h), which fuses the large ones, and releases each value
--- after its last use. A run and a save first compute the inputs and constants that a compiled function has deferred.
local native = require("moth.internal.native")

local native_graph = {}

--- The description of an input or an output.
---@class moth.graph.Type
---@field name string? by default it is named by its position
---@field dtype string? with `shape` and `device`, of a tensor
---@field shape integer[]?
---@field device string?
---@field dynamic table<integer, string>? the names of dimensions; an output's is empty if it equals no input's size
---@field number boolean? it is no tensor
---@field unknown boolean? of an output: not even its rank is known

---@class moth.graph.Description
---@field inputs moth.graph.Type[]
---@field constants moth.Tensor[] held by reference
---@field watched moth.Tensor[]? a run declines once one of these has been freed
---@field steps { op: string, args: any[], body: table? }[] named as in a file, with `{ value = k }` for a value
---@field outputs any[] values, numbers, booleans and strings
---@field output_types moth.graph.Type[]? only a file needs them
---@field layout string? how the inputs and outputs nest; it is only saved
---@field version integer? of the file that it was read from

---@class moth.graph.Program
local Program = {}

--- Returns true and the outputs. It returns false, having done nothing, if the inputs are not those described, a
--- constant was resized or revoked, the program was freed, or any key but a backend would get the calls.
---@type fun(self: moth.graph.Program, ...): boolean, ...
Program.run = native.run_program

---@type fun(self: moth.graph.Program, path: string)
Program.save = native.save_program

--- Lets go of the constants at once.
---@type fun(self: moth.graph.Program)
Program.free = native.free_program

local metatable = native.program_metatable()
metatable.__index, metatable.__gc, metatable.__release = Program, native.finalize, Program.free

---@param steps table[]
---@param asked table<string, true>
---@return string? reason why one of the ops cannot be a step
local function refusal_of(steps, asked)
  for _, step in ipairs(steps) do
    local refusal = not (asked[step.op] or step.op:find("^[@?]")) and native.step_refusal(step.op)
    asked[step.op] = true
    if refusal then return ("%s cannot be a step of a graph: %s"):format(step.op, refusal) end
    local in_body = step.body and refusal_of(step.body.steps, asked)
    if in_body then return in_body end
  end
end

---@param description moth.graph.Description
---@return moth.graph.Program?
---@return string? reason why one of its ops cannot be a step
function native_graph.program(description)
  local refusal = refusal_of(description.steps, {})
  if refusal then return nil, refusal end
  return native.new_program(description, description.watched or {})
end

--- Whether an op runs on a device without a script.
---@type fun(op: string, device: string): boolean
native_graph.has_kernel = native.has_kernel

--- Reads a graph file.
---@type fun(source: string, is_path: boolean, device: string?): moth.graph.Description
native_graph.read = native.read_graph

return native_graph
