--- Prints Moth's public names, a line each: those of Lua, with options and a wrapper's hooks; the ops with their
--- arguments; and the library's symbols.
--- usage: build/moth spec/system/builds/surface.lua build/libmoth.so, in the project's root.
local moth = require("moth")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

local lines, is_op = {}, {}

local function matches(command, pattern) return assert(io.popen(command)):read("*a"):gmatch(pattern) end

local function add_fields(prefix, fields)
  for name in pairs(fields) do
    local is_public = type(name) == "string" and not name:find("^_")
    if is_public and not (is_op[name] and (fields == moth or fields == tensor.methods)) then
      lines[prefix .. name] = true
    end
  end
end

--- Its own functions, and those that it inherits.
local function add_methods(class, object)
  while type(object) == "table" or type(object) == "userdata" do
    for name, value in pairs(type(object) == "table" and object or {}) do
      if type(value) == "function" and not name:find("^_") then lines[class .. ":" .. name] = true end
    end
    local parent = (getmetatable(object) or {}).__index
    object = parent ~= object and parent or nil
  end
end

--- An object has other fields too, so these are the ones that the manual names.
local function add_data(class, object, names)
  for name in names:gmatch("%S+") do
    lines[class .. "." .. name] = object[name] ~= nil or nil
  end
end

--- The error for an unknown option lists the known ones. Its table comes after the given arguments.
local function add_options(name, fn, ...)
  local args = { ... }
  args[#args + 1] = { ["?"] = true }
  local _, fault = pcall(fn, unpack(args))
  for option in (tostring(fault):match("the options are (.*)") or ""):gmatch("[%w_]+") do
    lines[("option %s %s"):format(name, option)] = true
  end
end

for _, name in ipairs(moth.list_ops()) do
  is_op[name] = true
  for _, op in ipairs(ops.matching(name)) do
    local arguments = {}
    for i, argument in ipairs(op.args) do
      arguments[i] = argument.name
    end
    lines[("op %s(%s)"):format(op.schema:match("^[^(]*"), table.concat(arguments, ", "))] = true
  end
end

getmetatable(moth.nn).whole()
add_fields("moth.nn.init.", moth.nn.init)
for name in matches("cat lua/init.lua", '\n  ([%w_]+) = "moth%.') do
  if type(moth[name]) == "table" then add_fields("moth." .. name .. ".", moth[name]) end
end
add_fields("moth.", moth)
add_fields("moth.modes.", require("moth.modes"))
lines["require moth.onnx"] = true
add_data("moth.onnx", require("moth.onnx"), "register trace")
add_data("ONNX", moth.load("spec/onnx/files/recurrent_script.onnx"), "inputs outputs")
for folder, name in matches("ls -d lua/modes/* lua/wrappers/*", "lua/(%w+)/([%w_]+)") do
  lines[("require moth.%s.%s"):format(folder, name)] = true
end

add_fields("Tensor:", tensor.methods)
add_fields("Tensor.", tensor.properties)
add_fields("Call:", ops.call_methods)
local x, leaf = moth.ones({ 1, 1 }), moth.ones({ 1 }):requires_grad_()
local library, graph, optimizer = moth.library("listed"), moth.trace(moth.neg, x), moth.optim.SGD({ leaf })
local mode, wrapper, module = moth.mode({ name = "listed" }), moth.wrapper({ name = "listed" }), moth.nn.Module()
local sandbox = moth.sandbox()
for class, object in pairs({
  Op = moth.op("add"),
  Mode = mode,
  Wrapper = wrapper,
  Library = library,
  Registration = library:def("listed() -> ()"),
  Generator = moth.generator(1),
  Graph = graph,
  Module = module,
  Optimizer = optimizer,
  Meter = moth.meter(),
  Sandbox = sandbox,
}) do
  add_methods(class, object)
end
add_fields("ModuleList:", moth.nn.ModuleList)
add_fields("ModuleDict:", moth.nn.ModuleDict)
for i = 1, debug.getinfo(moth.cuda.record_event, "u").nups do -- only a GPU makes an event
  local _, class = debug.getupvalue(moth.cuda.record_event, i)
  if type(class) == "table" and rawget(class, "__index") == class then add_methods("Event", class) end
end
for name, value in pairs(sandbox.moth) do
  if not is_op[name] then lines["sandbox " .. name] = true end
  if type(value) == "table" then add_fields("sandbox " .. name .. ".", value) end
end

add_data("Op", moth.op("add"), "name overload schema args returns tags is_builtin tensor_args dim_args many_tensors")
add_data("Parameter", moth.op("add").args[3], "name type kind default optional list written keyword_only holds_tensors")
add_data("Parameter", moth.op("view").returns[1], "view_of")
add_data("Explanation", moth.explain("add", x, x)[1], "key how source")
add_data("Graph", graph, "inputs outputs nodes input_names output_names")
add_data("Node", graph.nodes[1], "op args results source")
add_data("Value", graph.outputs[1], "shape dtype device node")
add_data("Value", moth.trace(moth.neg, moth.dynamic(x, { "n" })).inputs[1], "dynamic")
add_data("Op", moth.trace(function(n) return -n end, 1).nodes[1].op, "is_intrinsic")
add_data("Module", module, "training")
add_data("Optimizer", optimizer, "lr param_groups")
add_fields("moth.memory().", moth.memory())

-- The built-in modes and wrappers, without the methods that all keys have.
local function add_own(name, key)
  for field, value in pairs(key) do
    if type(value) == "function" and not field:find("^_") then lines[name .. ":" .. field] = true end
  end
  local methods = getmetatable(key).methods
  add_fields(name .. " Tensor:", methods)
  add_fields(name .. " Tensor:", getmetatable(methods) and getmetatable(methods).__index or {}) -- behind its `shape`
end
for name in matches("ls lua/modes", "([%w_]+)%.lua") do
  local new = require("moth.modes." .. name)
  add_own(name, new())
  add_data(name, new(), "total by_op ms")
  add_options(name, new)
end
for _, name in ipairs({ "autograd", "lazy", "named", "nested" }) do
  add_own(name, require("moth.wrappers." .. name))
end

-- A hook is listed if Moth calls it.
local hooks = {}
for name in ("__tostring shape size numel strides version is_contiguous decompose with_inner"):gmatch("%S+") do
  hooks[name] = function()
    lines["hook " .. name] = true
    error("listed")
  end
end
wrapper:update({ methods = hooks })
local hooked = wrapper:wrap(x)
local around = moth.wrapper({ name = "around" }):wrap(hooked)
for _, use in ipairs({ tostring, around.shape, around.size, around.numel, around.strides, around.is_contiguous }) do
  pcall(use, around, 1)
end
for _, use in ipairs({ tensor.deep_version, moth.flatten, moth.grad(moth.sum) }) do
  pcall(use, hooked)
end

for name, call in pairs({
  backward = { leaf.backward, leaf },
  configure = { moth.configure },
  decode = { moth.decode, "" },
  def = { library.def, library, "" },
  from_dlpack = { moth.from_dlpack, 0 },
  from_pointer = { moth.from_pointer, 0, {} },
  library = { moth.library, "listed" },
  load = { moth.load, "?" },
  new = { wrapper.new, wrapper },
  reload = { moth.reload, mode, "?" },
  save = { moth.save, "?", x },
  to_dlpack = { moth.to_dlpack, x },
  Buffer = { moth.nn.Buffer, x },
  Parameter = { moth.nn.Parameter, x },
  load_state_dict = { module.load_state_dict, module, {} },
  parameters = { module.parameters, module },
  Adam = { moth.optim.Adam, { leaf } },
  AdamW = { moth.optim.AdamW, { leaf } },
  SGD = { moth.optim.SGD, { leaf } },
  clip_grad_norm_ = { moth.optim.clip_grad_norm_, x, 1 },
  average_gradients = { moth.distributed.average_gradients, {} },
  assert_close = { moth.testing.assert_close, x, x },
  check_mode = { moth.testing.check_mode, mode },
  check_wrapper = { moth.testing.check_wrapper, wrapper },
  gradcheck = { moth.testing.gradcheck, moth.neg, { x } },
}) do
  add_options(name, unpack(call))
end
for name, class in pairs(moth.nn) do
  if type(class) == "table" then add_options(name, class) end
end

for symbol in matches("nm --dynamic --defined-only --format=just-symbols " .. arg[1], "%S+") do
  if not symbol:find("^luaopen_moth_") then lines["symbol " .. symbol] = true end
end

local sorted = {}
for line in pairs(lines) do
  sorted[#sorted + 1] = line
end
table.sort(sorted)
print(table.concat(sorted, "\n"))
