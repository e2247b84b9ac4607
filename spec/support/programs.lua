-- Random programs of pointwise ops, views and writes, run natively and op by op.
local ffi = require("ffi")
local moth = require("moth")
local native = require("moth.graph.native_graph")

local programs = {}

function programs.value(number) return { value = number } end

function programs.describe_input(input)
  if type(input) == "number" then return { number = true } end
  return { dtype = input:dtype(), shape = input:shape(), device = input:device() }
end

local DTYPES = { "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float64", "float32" }
local SHAPES = { { 1001, 3 }, { 1100, 2 }, { 48, 48 }, { 3, 1111 }, { 5, 90, 7 }, { 2500 } }
local NUMBERS = { 0, 1, 2, -3, 0.5, 0.1, -0.8, 300, 2 ^ 33, true }
local COMMON = { "add", "add", "sub", "mul", "mul", "add_", "where", "where", "lt", "neg", "copy_", "to", "clone" }
local OTHERS = { "zeros", "ones", "full", "flip_view", "sum" }

local pointwise = {}
for _, name in ipairs(moth.list_ops()) do
  name = type(name) == "table" and name.name or name
  if moth.op(name).tags.pointwise and native.has_kernel(name, "cpu") then pointwise[#pointwise + 1] = name end
end
table.sort(pointwise)

local function pick(list) return list[math.random(#list)] end

local function random_input(shape, main, device)
  local dtype = math.random(3) == 1 and pick(DTYPES) or main
  local function fresh(sizes) return (moth.randn(sizes) * 4):to(dtype):to(device) end
  local form, sizes = math.random(10), { unpack(shape) }
  if form == 1 then return fresh({ shape[#shape] }) end
  if form == 2 then return fresh({}) end
  if form == 3 then
    sizes[#sizes] = 1
  elseif form == 4 then
    sizes[1], sizes[#sizes] = sizes[#sizes], sizes[1]
    return fresh(sizes):transpose(1, -1)
  elseif form == 5 then
    sizes[#sizes] = 2 * sizes[#sizes] + 2
    local whole, size = fresh(sizes), shape[#shape]
    return whole:slice(-1, 1, size), whole:slice(-1, pick({ 1, 2, size + 1 })):slice(-1, 1, size)
  end
  return fresh(sizes)
end

local function random_inputs(seed, device)
  math.randomseed(seed)
  moth.seed(seed)
  local shape, main, inputs = pick(SHAPES), math.random(2) == 1 and "float32" or pick(DTYPES), {}
  for _ = 1, 4 do
    local one, other = random_input(shape, main, device)
    inputs[#inputs + 1] = one
    inputs[#inputs + 1] = other
  end
  inputs[#inputs + 1] = pick({ 2, 0.25 })
  return inputs, shape
end

local function random_call(values, shape, device)
  local function tensor()
    repeat
      local number = math.random(2) == 1 and math.random(#values) or math.max(1, #values - math.random(0, 2))
      if moth.is_tensor(values[number]) then return programs.value(number) end
    until false
  end
  local name = pick(pick({ COMMON, COMMON, pointwise, pointwise, pointwise, math.random(3) == 1 and OTHERS or COMMON }))
  if name == "flip_view" then return "transpose", { tensor(), 1, -1 } end
  if name == "sum" then return name, { tensor(), { 1 } } end
  if name == "to" then return name, { tensor(), pick(DTYPES) } end
  if name == "zeros" or name == "ones" then return name, { shape, pick(DTYPES), device } end
  if name == "full" then return name, { shape, pick(NUMBERS), pick(DTYPES), device } end
  local args = {}
  for i, arg in ipairs(moth.op(name).args) do
    local takes_tensor, takes_number = arg.type:find("Tensor"), arg.type:find("Scalar") or arg.type:find("float")
    if (arg.optional or arg.default ~= nil) and math.random(3) > 1 then
      args[i] = nil
    elseif takes_tensor and (not takes_number or math.random(3) > 1) then
      args[i] = tensor()
    else
      args[i] = takes_number and pick(NUMBERS) or "tanh"
    end
  end
  for number, each in ipairs(name == "where" and values or {}) do
    if moth.is_tensor(each) and each:dtype() == "bool" then args[1] = programs.value(number) end
  end
  return name, args
end

local function call(name, args, values)
  local named = {}
  for i, arg in ipairs(moth.op(name).args) do
    named[arg.name] = type(args[i]) == "table" and values[args[i].value] or args[i]
  end
  return moth[name](named)
end

--- Which NaN an op gives may depend on the order of its operands in an instruction.
local function bytes_of(t)
  local plain = t:to("cpu")
  plain = plain:dtype():find("float") and plain:masked_fill(plain:isnan(), 12345) or plain
  plain = plain:clone()
  local size = ({ bool = 1 })[t:dtype()] or t:dtype():match("%d+") / 8
  return t:dtype() .. table.concat(t:shape(), "x") .. ffi.string(plain:data(), plain:numel() * size)
end

--- Raises unless the program of this seed gives the same natively.
function programs.check_random(seed, device, length)
  local inputs, shape = random_inputs(seed, device)
  local values, description, shown = { unpack(inputs) }, { inputs = {}, steps = {}, outputs = {} }, {}
  for i, input in ipairs(inputs) do
    description.inputs[i] = programs.describe_input(input)
  end
  for _ = 1, length or pick({ 4, 12, 30, 90 }) do
    local name, args = random_call(values, shape, device)
    if name == "mul" and math.random(2) == 1 then args[2] = programs.value(#inputs) end
    local ok, result = pcall(call, name, args, values)
    if ok and result:numel() < 1e5 then
      values[#values + 1], shown[#shown + 1] = result, name
      table.insert(description.steps, { op = name, args = args })
      if math.random(4) == 1 then table.insert(description.outputs, programs.value(#values)) end
    end
  end
  for number = 1, #inputs - 1 do
    table.insert(description.outputs, programs.value(number))
  end
  local program = assert(native.program(description))
  local results = { program:run(unpack((random_inputs(seed, device)))) }
  program:free()
  assert(results[1], "the program declined")
  for i, output in ipairs(description.outputs) do
    local wanted, got = values[output.value], results[i + 1]
    if bytes_of(wanted) ~= bytes_of(got) or wanted:version() ~= got:version() then
      error(("seed %d: step %d differs, of %s"):format(seed, output.value - #inputs, table.concat(shown, " ")))
    end
  end
end

return programs
