--- The steps of a round. Each calls an op, a public function or a method. Ops are found by their schemas, and the
--- others by walking the module and the objects that it gives, so a new one is called without being listed.
local cases = require("moth.testing.cases")
local guarded = require("spec.fuzz.guarded")
local input = require("moth.testing.input")
local moth = require("moth")
local quantized = require("moth.wrappers.quantized")
local round = require("spec.fuzz.round")
local signatures = require("spec.fuzz.signatures")
local values = require("spec.fuzz.values")

jit.off(true, true)

local between, chance, pick = round.between, round.chance, round.pick

local TENSOR_METHODS = require("moth.internal.tensor").methods

local OPS = cases.ops()
local is_op = {}
for _, name in ipairs(OPS) do
  is_op[name] = true
end

-- ---- The sandbox ----

--- The value as a mod would have it.
local function of_mod(value, seen)
  if type(value) == "table" and not getmetatable(value) then
    local copy = seen[value] or {}
    for key, item in pairs(seen[value] and {} or value) do
      seen[value] = copy
      copy[key] = of_mod(item, seen)
    end
    return copy
  end
  local ok, given = pcall(round.sandbox.give, round.sandbox, value)
  if not ok then return value end
  return type(value) == "function" and function(...) return given(...) end or given
end

--- Calls `owner[name]`. In a round with a sandbox, most calls go through that.
local function call(owner, name, args, kind)
  local sandbox = round.sandbox
  local view = sandbox and chance(0.8) and (owner == moth and sandbox.moth or of_mod(owner, {}))
  local found, fn = pcall(function() return view[name] end)
  if not (found and fn) then return round.call(name, owner[name], args, kind) end
  local function through(...) return sandbox:take((fn(...))) end
  return round.call("mod's " .. name, through, of_mod(args, {}), kind)
end

-- ---- Ops ----

local function from_schema(op)
  local args, named = { n = 0 }, nil
  for _, arg in ipairs(op.args) do
    local kind = arg.type:gsub("%b()", "")
    if arg.keyword_only or named or arg.default ~= nil and chance(0.5) then
      named = named or {}
      if chance(0.4) then named[arg.name] = values.make(kind) end
    else
      args.n = args.n + 1
      args[args.n] = values.make(kind)
    end
  end
  args.n = args.n + (named and 1 or 0)
  args[args.n] = named or args[args.n]
  return args
end

--- A sample is a call that works, so one change to it gets past the first checks. Its tensors may be one and the same.
local function from_sample(group)
  local dtype, rate, last = pick(group.dtypes), pick({ 0.05, 0.2, 0.4 }), nil
  local function fill(value)
    if input.is(value) then
      last = last and chance(rate / 2) and last or value:make(dtype)
      return chance(rate * 1.5) and values.disguise(last) or last
    end
    if chance(rate / 4) then return values.wrong() end
    if type(value) == "number" and chance(rate) then return chance(0.7) and values.extreme() or between(-3, 9) end
    if type(value) ~= "table" then return value end
    if value.text then
      return value == input.DTYPE and dtype or values.make(value == input.DEVICE and "device" or "Generator")
    end
    local copy = {}
    for _, key in ipairs(input.keys(value)) do
      copy[key] = fill(value[key])
    end
    return copy
  end
  local sample, args, named = pick(group), {}, {}
  for _, key in ipairs(input.keys(sample)) do
    (type(key) == "string" and named or args)[key] = fill(sample[key])
  end
  args.n = table.maxn(sample) + 1
  args[args.n] = next(named) and named or nil
  return args
end

--- A mode would take hours to read a view of such a shape.
local function is_vast(shape)
  for _, size in pairs(type(shape) == "table" and shape or { shape }) do
    if type(size) == "number" and size > 255 then return true end
  end
end

--- Millions of parts are within the limit, and take minutes and gigabytes.
local function has_millions_of_parts(t, length)
  local ok, shape = pcall(TENSOR_METHODS.shape, t)
  for _, size in ipairs(ok and type(shape) == "table" and type(length) == "number" and shape or {}) do
    if type(size) == "number" and size / length > 1e5 and size / length <= 2 ^ 24 then return true end
  end
end

local function call_op()
  local name = pick(OPS)
  if name:find("_$") and chance(0.6) then name = pick(OPS) end
  local groups = cases.groups[cases.functional(name) or name]
  local group = groups and chance(0.7) and pick(groups)
  local args = group and group[1] and from_sample(group) or from_schema(moth.op(name))
  if name == "expand" and is_vast(args[2]) then args[1] = moth.to(args[1], "meta") end
  if name == "split" and has_millions_of_parts(args[1], args[2]) then args[2] = 1 end
  local result = call(moth, name, args)
  if chance(0.3) and moth.is_tensor(result) then call(result, "backward", { moth.sum(result), n = 1 }) end
end

local SPARSE_OPS = round.words([[coalesce is_coalesced indices values to_dense to clone neg sum mean transpose permute
  add sub mul div add_ sub_ matmul matmul linear]])

--- The samples have no sparse tensors. The other operand mostly fits.
local function call_sparse_op()
  local shape, dtype, count, rows = values.make("shape"), values.kinds.dtype(), between(0, 5), {}
  local function make()
    for dim = 1, #shape do
      rows[dim] = {}
      for i = 1, count do
        rows[dim][i] = chance(0.98) and between(1, math.min(shape[dim], 3)) or values.extreme()
      end
    end
    local stored = input.real(count):make(dtype)
    local args = { moth.tensor(rows, { dtype = "int64" }), stored, shape, n = 3 }
    if chance(0.3) then args[2] = values.disguise(stored) end
    return round.call("sparse_coo", moth.sparse_coo, args)
  end
  if chance(0.2) then shape[between(1, #shape)] = values.extreme() end
  local name, sparse = pick(SPARSE_OPS), make()
  local args = from_schema(moth.op(name))
  args[1] = sparse
  if moth.op(name).args[2] and moth.op(name).args[2].holds_tensors and chance(0.8) then
    local dense = input.real(unpack(name == "matmul" and { shape[#shape], 2 } or shape))
    args[2] = chance(0.3) and make() or values.disguise(dense:make(dtype))
    if chance(0.4) then
      args[1], args[2] = args[2], args[1]
    end
  end
  call(moth, name, args)
end

local function call_library_op()
  local name = pick({ "a", "a", "b" })
  call(moth.ops.fuzz, name, from_schema(moth.op("fuzz::" .. name)))
end

-- ---- Functions and methods ----

local SYNTAX = {
  __call = function(object, ...) return object(...) end,
  __index = function(object, key) return object[key] end,
  __newindex = function(object, key, value)
    round.is_misled = round.is_misled or key == "inner"
    object[key] = value
  end,
  __tostring = tostring,
  __add = function(a, b) return -a + b end,
}

local function arguments(name)
  local signature = signatures[name]
  while signature and signature.or_else and chance(0.5) do
    signature = signature.or_else
  end
  signature = signature or pick({ {}, {}, { "Tensor" }, { "Any", "Any" } })
  return values.arguments(signature), signature.gives
end

local FUNCTIONS = {}
local LOADED_ON_USE =
  [[checkpoint compile compile_stats dynamic grad hessian jacfwd jacrev jvp meter reload sandbox scan
  stft trace value_and_grad vjp vmap]]
for name in LOADED_ON_USE:gmatch("%S+") do
  assert(moth[name]) -- it loads on use
end
local OWNERS = { moth, moth.tree, moth.nn.init, moth.optim.lr_scheduler, require("moth.modes"), (require("moth.onnx")) }
for name in ("nn optim graph testing cuda distributed data distributions fft linalg"):gmatch("%S+") do
  OWNERS[#OWNERS + 1] = moth[name]
end
local HAS_CLASSES = { [moth.nn] = true, [moth.distributions] = true, [moth.optim.lr_scheduler] = true }
for _, owner in ipairs(OWNERS) do
  for _, name in ipairs(round.sorted_keys(owner)) do
    local is_callable = type(owner[name]) == "function" or HAS_CLASSES[owner]
    if is_callable and not (owner == moth and is_op[name]) then FUNCTIONS[#FUNCTIONS + 1] = { owner, name } end
  end
end
local modes = {}
for _, name in ipairs(round.sorted_keys(signatures)) do
  modes[name] = name:find("^modes%.") and require("moth." .. name) or nil
  FUNCTIONS[#FUNCTIONS + 1] = modes[name] and { modes, name } or nil
end

local FAVOURITES =
  round.words("with with with with scope mode wrapper library compile trace vmap grad jvp save load scan")

local function call_function()
  local owner, name = unpack(chance(0.5) and { moth, pick(FAVOURITES) } or pick(FUNCTIONS))
  call(guarded[name] and guarded or owner, name, arguments(name))
end

local function methods_of(object)
  local found, owners = {}, { object }
  if moth.is_tensor(object) then
    owners = { TENSOR_METHODS, rawget(object, "_handlers") and object._handlers.methods or nil }
  elseif type(object) == "table" and not getmetatable(object) then
    owners = {}
  end
  for _, owner in ipairs(owners) do
    for _, name in ipairs(type(owner) == "table" and round.sorted_keys(owner) or {}) do
      local is_method = type(owner[name]) == "function" and not name:find("^_")
      found[#found + 1] = is_method and not (owner == TENSOR_METHODS and is_op[name]) and name or nil
    end
    local parent = (debug.getmetatable(owner) or {}).__index
    owners[#owners + 1] = type(parent) == "table" and parent ~= owner and parent or nil
  end
  return found
end

local OBJECTS = round.words([[tensor tensor tensor tensor mode wrapper shared_key call op library library library
  registration graph graph module module optimizer generator meter sandbox distribution scheduler handle]])

local function call_method()
  local kind = pick(OBJECTS)
  local object = kind == "shared_key" and values.kinds.shared_key() or round.recall(kind)
  if not object then return call_function() end
  local is_mutable = kind == "tensor" or kind == "module" or kind == "optimizer" or kind == "call"
  local name = chance(0.2) and pick(round.sorted_keys(SYNTAX)) or pick(methods_of(object)) or "__tostring"
  if name == "__newindex" and not is_mutable or name == "close" and chance(0.7) then name = "__call" end
  local args, gives = arguments(name)
  if SYNTAX[name] or not chance(round.rudeness) then -- else it is called with a dot
    args = { chance(round.rudeness) and values.wrong() or object, n = args.n + 1, unpack(args, 1, args.n) }
  end
  if name == "__newindex" then args[1] = object end
  call(SYNTAX[name] and SYNTAX or name == "update" and guarded or object, name, args, gives)
end

--- Again with the same arguments, so that a compiled function finds its plan.
local function call_made()
  local made, args = round.recall(pick({ "function", "function", "graph", "module" })), arguments("__call")
  for _ = 1, made and between(1, 3) or 0 do
    round.call("what was made", made, args)
  end
end

local function trace_and_replay()
  local args = values.arguments({ "fn", "Tensor", "Tensor|Scalar" })
  if chance(0.5) then args[3] = moth.clone(args[2]) end
  local graph = round.call("trace", moth.trace, args, "graph")
  if chance(0.3) then
    round.call("save", moth.save, { "a.mothgraph", graph, n = 2 })
    graph = round.call("load", moth.load, { "a.mothgraph", n = 1 }, "graph")
  end
  for _ = 1, 3 do
    local x = chance(0.5) and values.disguise(args[2]) or args[2]
    local y = chance(0.2) and x or chance(0.3) and values.disguise(args[3]) or args[3]
    pcall(round.call, "run", graph.run, { graph, { x, y }, n = 2 })
  end
end

--- Only ops on thousands of elements are deferred and fused, and only then do layers get packed weights.
local function compile_large()
  local compiled = round.call("compile", moth.compile, { values.make("large_fn"), n = 1 })
  local args = values.arguments({ "large", "large" })
  for _ = 1, between(1, 6) do
    args[2] = chance(0.3) and values.make(pick({ "large", "float" })) or args[2]
    pcall(round.call, "what was compiled", compiled, args)
  end
end

local function scan_and_differentiate()
  local args = values.arguments({ "scan_step", "leaf", "rows" })
  local function total(carry)
    local last = round.call("scan", guarded.scan, { args[1], carry, args[3], n = 3 })
    return moth.sum(last)
  end
  local transformed = pick({ moth.grad, moth.hessian, moth.vmap, moth.compile, moth.jacfwd })(total)
  if chance(0.3) then transformed = round.call("trace", moth.trace, { transformed, args[2], n = 2 }, "graph") end
  round.call("what was made", transformed, { args[2], n = 1 })
end

--- A layer with sizes that fit each other, its gradient, and sometimes its way through an ONNX file.
local function use_layer()
  local name, args, shape = values.kinds.layer()
  local layer, x = round.call(name, moth.nn[name], args, "module"), input.real(unpack(shape)):make("float32")
  x = chance(0.3) and values.disguise(x) or x
  if chance(0.2) then pcall(round.call, "convert", quantized.convert, { quantized, layer, n = 2 }) end
  local function forward(t)
    return (layer(t, name == "MultiheadAttention" and t or nil, name == "MultiheadAttention" and t or nil))
  end
  if chance(0.3) then
    local example = chance(0.5) and moth.dynamic(x, { "batch" }) or x
    round.call(
      "save",
      moth.save,
      { "a.onnx", round.call("trace", moth.trace, { forward, example, n = 2 }, "graph"), n = 2 }
    )
    forward = round.call("load", moth.load, { "a.onnx", n = 1 }, "module")
  end
  local y = round.call("forward", chance(0.2) and moth.checkpoint or moth.scope, { forward, x, n = 2 })
  call(y, "backward", { moth.sum(y), n = 1 })
end

local function define_op()
  local library = round.recall("library") or round.call("library", moth.library, { "fuzz", n = 1 }, "library")
  for _, name in ipairs({ "def", "impl", "derivative" }) do
    local args, gives = arguments(name)
    pcall(round.call, name, library[name], { library, n = args.n + 1, unpack(args, 1, args.n) }, gives)
  end
end

--- Has a finalizer bring a value back, after those of its own parts have run.
local function resurrect()
  local kind = pick({ "mode", "wrapper", "graph", "function", "tensor", "meter", "coroutine", "call" })
  local value = table.remove(round.met[kind] or {})
  if kind == "mode" or kind == "wrapper" then round.switch_off({ value }) end
  local holder = getmetatable(newproxy(true))
  holder.value, holder.__gc = value, function(proxy) round.meet(getmetatable(proxy).value, kind) end
end

local STEPS = {}
for _, weight in ipairs({
  { call_op, 20 },
  { call_function, 10 },
  { call_method, 10 },
  { call_made, 4 },
  { call_sparse_op, 3 },
  { call_library_op, 2 },
  { trace_and_replay, 2 },
  { compile_large, 1 },
  { scan_and_differentiate, 1 },
  { use_layer, 1 },
  { define_op, 1 },
  { resurrect, 1 },
}) do
  for _ = 1, weight[2] do
    STEPS[#STEPS + 1] = weight[1]
  end
end

return function() pick(STEPS)() end
