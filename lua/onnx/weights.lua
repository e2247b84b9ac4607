--- Reads a model's constants, and decides what each becomes: a parameter, a buffer, or a known value in the program.
local entries = require("moth.internal.entries")
local file_errors = require("moth.io.file_errors")
local is_module = require("moth.nn.tree").is_module
local known = require("moth.onnx.known")
local moth = require("moth")
local signature = require("moth.onnx.signature")

jit.off(true, true)

local SETTINGS = { list = true, number = true, scalar = true, setting = true }
local MASKED = { Add = true, Attention = true, Expand = true, Slice = true, Where = true }

--- The key under which PyTorch's `torch.export` says whether an initializer is a "PARAMETER".
local PYTORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"

---@param graph moth.onnx.Graph
---@param steps moth.onnx.Step[]
---@return moth.onnx.Step[] steps with those of its subgraphs
local function all_steps(graph, steps)
  for _, step in ipairs(graph.steps) do
    for _, inner in ipairs(step.graphs) do
      all_steps(inner, steps)
    end
    steps[#steps + 1] = step
  end
  return steps
end

--- By slot: "setting" if an operator needs its elements in Lua, also by way of shape arithmetic; or else "state" if
--- it must not be trained; or else "bias" if it may be an attention mask.
---@param steps moth.onnx.Step[]
---@param constants table<integer, moth.onnx.Constant>
---@return table<integer, string>
local function uses_of(steps, constants)
  local may_be_known, uses = {}, {}
  for slot, constant in entries(constants) do
    may_be_known[slot] = constant.count <= known.MOST_ITEMS
  end
  for _, step in ipairs(steps) do
    local folds = step.operator.folds
    for _, slot in ipairs(step.inputs) do
      folds = folds and (not slot or may_be_known[slot])
    end
    for _, slot in ipairs(step.outputs) do
      may_be_known[slot] = may_be_known[slot] or folds or step.name == "Shape" or step.name == "Size"
    end
  end
  for at = #steps, 1, -1 do
    local step = steps[at]
    local gives_setting = step.operator.folds and uses[step.outputs[1]] == "setting"
    for i, slot in ipairs(step.inputs) do
      local kind = signature.input(step.operator, i).kind
      if slot and may_be_known[slot] and (gives_setting or SETTINGS[kind]) then
        uses[slot] = "setting"
      elseif slot and kind == "state" then
        uses[slot] = uses[slot] == "setting" and "setting" or "state"
      elseif slot and MASKED[step.name] then
        uses[slot] = uses[slot] or "bias"
      end
    end
  end
  return uses
end

--- The kinds of initializers by name; nil unless PyTorch has noted them.
---@param graph table a GraphProto
---@return table<string, string>?
local function pytorch_kinds(graph)
  local kinds
  for _, list in ipairs({ graph.input, graph.value_info }) do
    for _, value in ipairs(list) do
      for _, entry in ipairs(value.metadata_props) do
        if entry.key == PYTORCH_KIND then
          kinds = kinds or {}
          kinds[value.name] = entry.value
        end
      end
    end
  end
  return kinds
end

--- Without a kind from PyTorch, an initializer is one of the exporter's numbers, or a weight that it has transposed.
---@param constant moth.onnx.Constant
---@param use string?
---@param kinds table<string, string>?
---@return "known"|"transient"|"buffer"|"parameter"
local function role_of(constant, use, kinds)
  local kind, is_float = kinds and kinds[constant.name], constant.stored:find("^b?float%d%d$")
  local is_fixed = not constant.is_initializer or kinds and not kind and constant.count == 1
  local is_index = constant.stored == "bool" or constant.stored:find("^int[36]")
  if constant.count <= known.MOST_ITEMS and (is_fixed or use == "setting" or is_index) then return "known" end
  if is_fixed then return "transient" end
  return is_float and (use or "bias") == "bias" and (kind or "PARAMETER") == "PARAMETER" and "parameter" or "buffer"
end

--- Puts a tensor in the module under its dotted name, so that `state_dict` has that name. A part of the name that is
--- empty or taken, as by a method, gains underscores.
---@return string[] path
local function place(module, name, t)
  local path, parts = {}, {}
  for part in (name .. "."):gmatch("(.-)%.") do
    parts[math.min(#parts + 1, 64)] = part
  end
  for i, part in ipairs(parts) do
    while part == "" or module[part] ~= nil and not (i < #parts and is_module(module[part])) do
      part = part .. "_"
    end
    module[part] = module[part] or i < #parts and moth.nn.Module() or t
    module, path[i] = module[part], part
  end
  return path
end

--- Reads the constants into a module.
---@param module moth.nn.Module
---@param graph moth.onnx.Graph
---@param constants table<integer, moth.onnx.Constant>
---@param message table the GraphProto
---@param device string
---@return table<integer, moth.onnx.Known> known by slot
---@return table<integer, string[]> paths by slot, of the module's tensors
return function(module, graph, constants, message, device)
  local uses, kinds, values, paths = uses_of(all_steps(graph, {}), constants), pytorch_kinds(message), {}, {}
  local function read(constant, role)
    local t = constant.read()
    if role == "known" then return known.is(t) and t or known.of(t) end
    t = (known.is(t) and moth.tensor(t.items, { dtype = t.type }) or t):to(device)
    local is_mask = role == "parameter" and uses[constant.slot] and t:numel() > 0 and t:amin():item() <= -1e4
    if role == "parameter" and not is_mask then return moth.nn.Parameter(t) end
    return moth.nn.Buffer(t, { persistent = role ~= "transient" })
  end
  for slot = 1, table.maxn(constants) do
    local constant = constants[slot]
    local role = constant and role_of(constant, uses[slot], kinds)
    local value = role and file_errors.about_tensor(constant.name, moth.scope, read, constant, role)
    if role == "known" then
      values[slot] = value
    elseif role then
      paths[slot] = place(module, constant.name, value)
    end
  end
  return values, paths
end
