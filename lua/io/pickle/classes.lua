--- What the classes and functions that a pickle may name stand for: Python's plain containers, PyTorch's tensors and
--- NumPy's arrays. Any other gives a foreign node.
---
--- A "tensor" node has the `storage`, `first`, `shape` and `strides` of a view, unchecked. An "array" node has an
--- `array` and the `bytes` of its elements. A "box" stands for its one item.
local elements = require("moth.io.elements")
local machine = require("moth.io.pickle.machine")
local moth = require("moth")
local quote = require("moth.io.file_errors").quote
local streams = require("moth.io.streams")
local strings = require("moth.io.strings")

local check, kind_of, NONE = machine.check, machine.kind, machine.NONE
local raise = require("moth.internal.errors").raise

local classes = {}

--- A pickle can refer to one string or list many times. Copies of those may add up to so many times its length.
local MOST_COPIES = 4

--- The state of the classes for one pickle.
---@class moth.pickle.Context: moth.pickle.Host
---@field storages table<string, moth.pickle.Node> the first reference to each, by its key
---@field foreign moth.pickle.Node? the first object of a class that Moth lacks
---@field allowance number of bytes and items, for copies

local function foreign(format, ...) return { kind = "foreign", what = format:format(...) } end

--- The tensors that Moth does not read, and what to do.
local LACKING = {
  ["torch._utils._rebuild_meta_tensor_no_storage"] = { "a tensor on meta", "it was saved without its elements" },
  ["torch._utils._rebuild_qtensor"] = { "a quantised tensor", "save its dequantize()" },
  ["torch._utils._rebuild_sparse_tensor"] = { "a sparse tensor", "save its to_dense()" },
}
local NO_CODE = "Moth runs no code from a file, so for a model save its state_dict(), or export it to ONNX"

---@param class any
---@return moth.pickle.Node
local function instance_of(class)
  if kind_of(class) == "foreign" then return class end
  check(kind_of(class) == "class", "it calls something other than a class")
  local what, advice = unpack(LACKING[class.name] or { "a Python object of " .. quote(class.name), NO_CODE })
  return { kind = "foreign", what = what, advice = advice }
end

--- What stands in the way of a node that is neither a container nor a tensor.
---@param node moth.pickle.Node
---@return moth.pickle.Node
function classes.as_foreign(node)
  if node.kind == "class" then return foreign("the Python class or function %s", quote(node.name)) end
  return node.kind == "dtype" and foreign("NumPy's dtype %s", quote(node.code)) or node
end

local function charge(context, count)
  context.allowance = context.allowance - count
  if context.allowance < 0 then
    raise("its pickle expands too far: the limit is copies of %d times its length", MOST_COPIES)
  end
end

local function expect(kind, value)
  check((kind_of(value) or type(value)) == kind, "an argument of a class has the wrong type")
  return value
end

-- ---- Python ----

local function as_list(_, items) return items == nil and {} or expect("list", items) end

local function as_string(_, bytes) return bytes == nil and "" or expect("string", bytes) end

--- Python 2 gives an OrderedDict a list of pairs.
local function as_dict(context, items)
  if kind_of(items) == "dict" then return items end
  local dict = { kind = "dict" }
  charge(context, #as_list(context, items))
  for i, pair in ipairs(items or {}) do
    check(#expect("list", pair) == 2, "a key has no value")
    dict[2 * i - 1], dict[2 * i] = pair[1], pair[2]
  end
  return dict
end

--- Protocols before 3 hold bytes as the text that they are in Latin-1.
local function encode(context, text, encoding)
  check(encoding == "latin1" or encoding == "latin-1", "its bytes are not in Latin-1")
  charge(context, #expect("string", text))
  return (text:gsub("[\194\195].", function(pair) return string.char(pair:byte() % 4 * 64 + pair:byte(2) % 64) end))
end

-- ---- PyTorch ----

local DTYPE_FAMILIES =
  { int = true, uint = true, qint = true, quint = true, float = true, bfloat = true, complex = true }

--- The name of one of PyTorch's dtypes, if `node` is one.
---@param node any
---@return string?
function classes.dtype_name(node)
  local name = kind_of(node) == "class" and node.name:match("^torch%.([%l%d_]+)$")
  return name and (name == "bool" or DTYPE_FAMILIES[name:match("^(%l+)%d")]) and name or nil
end

local function tensor(storage, first, shape, strides, stored, flags)
  if kind_of(flags) == "dict" and flags[1] then
    return { kind = "foreign", what = "a lazily negated tensor", advice = "save its resolve_neg()" }
  end
  expect("storage", storage)
  stored = stored or storage.type
  return { kind = "tensor", storage = storage, type = stored, first = first, shape = shape, strides = strides }
end

local function tensor_v2(_, storage, first, shape, strides, _, _, flags)
  return tensor(storage, first, shape, strides, nil, flags)
end

--- A dtype with no class of storage lies in an untyped one.
local function tensor_v3(_, storage, first, shape, strides, _, _, dtype, flags)
  local name = check(classes.dtype_name(dtype), "a tensor has no dtype")
  local stored = elements.find_type("name", name)
  if not stored then return foreign("a tensor of %s, which Moth does not have", name) end
  return tensor(storage, first, shape, strides, stored, flags)
end

local function parameter(_, data) return expect("tensor", data) end

local PLAIN_TENSORS = { ["torch.Tensor"] = true, ["torch.nn.parameter.Parameter"] = true }

--- A tensor that has attributes, or is of a subclass.
local function typed_tensor(context, rebuild, class, arguments)
  if not PLAIN_TENSORS[expect("class", class).name] then return instance_of(class) end
  check(expect("class", rebuild).name:find("^torch%._utils%."), "a tensor is made by an unknown function")
  return context.call(rebuild, arguments)
end

local function device(_, name, index)
  check(#expect("string", name) < 100, "a device has no name")
  return index and ("%s:%.0f"):format(name, expect("number", index)) or name
end

--- Reads ("storage", class, key, device, size), which may end with a range of that storage, or ("module", class, ...).
--- Protocol 0 has the text of that tuple.
local function refer(context, id)
  if type(id) == "string" then
    local name, key, size = id:sub(1, 500):match("^%('storage', <class '([%w_.]+)'>, '(%w+)', '[^']*', (%d+)")
    name = name or check(id:match("^%('module', <class '([^']*)'"), "it refers to something other than a storage")
    id = { key and "storage" or "module", { kind = "class", name = name }, key or "", "", tonumber(size) }
  end
  if expect("list", id)[1] == "module" then return expect("class", id[2]) end
  check(id[1] == "storage", "it refers to something other than a storage")
  local name, key = expect("class", id[2]).name, expect("string", id[3])
  local stored = elements.find_type("torch", name:find("%.UntypedStorage$") and "ByteStorage" or name:match("[^.]*$"))
  local storage = foreign("a tensor in a %s, whose dtype Moth does not have", quote(name))
  if stored and name:find("^torch%.") then
    local start = kind_of(id[6]) == "list" and expect("number", id[6][2]) or 0
    storage = { kind = "storage", key = key, type = stored, size = expect("number", id[5]), start = start }
  end
  context.storages[key] = context.storages[key] or storage
  return storage
end

-- ---- NumPy ----

local function numpy_dtype(_, code) return { kind = "dtype", code = expect("string", code):sub(1, 20) } end

local function numpy_array(context, bytes, dtype, shape, fortran)
  local code, sizes = expect("dtype", dtype).code, expect("list", shape)
  if code:find("^O") and #sizes <= 1 then -- its objects are in a list
    check(#expect("list", bytes) == (sizes[1] or 1), "an array's sizes do not add up")
    return sizes[1] and bytes or bytes[1]
  end
  local stored = elements.find_type("npy", code) or strings.find_type(code)
  if not stored or #sizes > 8 then
    return foreign("a %d-d NumPy array of %s, which Moth does not have", #sizes, quote(code))
  end
  local array = { type = stored, shape = { unpack(sizes) }, offset = 0, swapped = dtype.swapped, fortran = fortran }
  check(elements.measure(array) == #expect("string", bytes), "an array's sizes do not add up")
  charge(context, #bytes + (stored.unit and strings.count(array) or 0))
  return stored.unit and strings.decode(array, bytes) or { kind = "array", array = array, bytes = bytes }
end

local function numpy_scalar(context, dtype, bytes)
  local node = numpy_array(context, expect("string", bytes), dtype, {})
  if kind_of(node) ~= "array" then return node end
  local letter = dtype.code:sub(1, 1)
  if letter == "i" or letter == "u" then
    return machine.integer((dtype.swapped and bytes:reverse() or bytes) .. (letter == "u" and "\0" or ""))
  end
  return moth.scope(function() return elements.read(streams.of_string(bytes), node.array):item() end)
end

local function numpy_buffer(context, bytes, dtype, shape, order)
  if order ~= "C" and order ~= "F" then return foreign("a NumPy array with permuted axes") end
  return numpy_array(context, bytes, dtype, shape, order == "F")
end

--- Sets the state of an object. A dictionary's or a tensor's state is its attributes, which are left out.
local function build(context, object, state)
  if kind_of(object) == "dtype" then
    object.swapped = expect("list", state)[2] == ">"
  elseif kind_of(object) == "box" then
    object[1] = numpy_array(context, expect("list", state)[5], state[3], state[2], state[4] == true)
  end
end

-- ---- The table ----

--- By their names in Python 2 and NumPy 1.
---@type table<string, fun(context: moth.pickle.Context, ...: any): any>
local CLASSES = {
  ["__builtin__.set"] = as_list,
  ["__builtin__.frozenset"] = as_list,
  ["__builtin__.bytes"] = as_string,
  ["__builtin__.bytearray"] = function(context, text, encoding)
    return encoding and encode(context, text, encoding) or as_string(context, text)
  end,
  ["_codecs.encode"] = encode,
  ["collections.OrderedDict"] = as_dict,
  ["collections.Counter"] = as_dict,
  ["collections.defaultdict"] = function() return { kind = "dict" } end,
  ["collections.deque"] = as_list,
  ["copy_reg._reconstructor"] = function(_, class) return instance_of(class) end,

  ["torch.Size"] = as_list,
  ["torch.device"] = device,
  ["torch._utils._rebuild_tensor"] = tensor_v2,
  ["torch._utils._rebuild_tensor_v2"] = tensor_v2,
  ["torch._utils._rebuild_tensor_v3"] = tensor_v3,
  ["torch._utils._rebuild_parameter"] = parameter,
  ["torch._utils._rebuild_parameter_with_state"] = parameter,
  ["torch.nn.parameter.Parameter"] = parameter,
  ["torch._tensor._rebuild_from_type"] = typed_tensor,
  ["torch._tensor._rebuild_from_type_v2"] = typed_tensor,

  ["numpy.dtype"] = numpy_dtype,
  ["numpy.core.multiarray.scalar"] = numpy_scalar,
  ["numpy.core.numeric._frombuffer"] = numpy_buffer,
  ["numpy.core.multiarray._reconstruct"] = function(_, class)
    return expect("class", class).name == "numpy.ndarray" and { kind = "box", NONE } or instance_of(class)
  end,
}
local OLD_MODULES = { builtins = "__builtin__", copyreg = "copy_reg" }

local MOST_ARGUMENTS = 8

local function call(context, class, arguments)
  local name = kind_of(class) == "class" and class.name or ""
  local make = CLASSES[name:gsub("^numpy%._core", "numpy.core"):gsub("^%l+", OLD_MODULES)]
  if not make then return instance_of(class) end
  check(#expect("list", arguments) <= MOST_ARGUMENTS, "a class is given too many arguments")
  if kind_of(arguments[1]) == "foreign" then return arguments[1] end
  return make(context, unpack(arguments))
end

---@param length integer of the pickle
---@return moth.pickle.Context
function classes.context(length)
  local context = { storages = {}, allowance = MOST_COPIES * length + 2 ^ 16 }
  function context.call(class, arguments)
    local made = call(context, class, arguments)
    context.foreign = context.foreign or kind_of(made) == "foreign" and made or nil
    return made
  end
  function context.build(object, state) build(context, object, state) end
  function context.refer(id) return refer(context, id) end
  return context
end

return classes
