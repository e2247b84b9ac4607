--- What a graph keeps of a tensor whose elements it does not need: a **stand-in** with the tensor's metadata methods.
--- Tensors that have one **signature**, which is a number for a dtype, a device and a shape, share their stand-in.
local native = require("moth.internal.native")
local ops = require("moth.internal.ops")
local tensor = require("moth.internal.tensor")

local inspect, state, ASK_SIGNATURE, rawget = native.inspect, native.state, native.constants.ASK_SIGNATURE, rawget

---@class moth.Metadata
---@field signature integer -1 if it has none
---@field sizes integer[]
---@field count integer of elements
---@field options { dtype: string, device: string }
---@field bytes integer of an element
---@field is_float boolean
---@field layout_name string
local Metadata = {}
local METATABLE = { __index = Metadata }

--- The list is unrolled, as a loop would keep a rule from being compiled.
function Metadata:shape()
  local s = self.sizes
  return { s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8] }
end

function Metadata:ndim() return #self.sizes end
function Metadata:numel() return self.count end
function Metadata:dtype() return self.options.dtype end
function Metadata:device() return self.options.device end
function Metadata:layout() return self.layout_name end
function Metadata:element_size() return self.bytes end
function Metadata:is_floating_point() return self.is_float end

--- A dimension that is not a plain, valid one is left to a real tensor, which converts it or raises.
function Metadata:size(dim)
  local size = type(dim) == "number" and self.sizes[dim < 0 and dim + #self.sizes + 1 or dim]
  return size or require("moth").empty(self.sizes, { device = "meta" }):size(dim)
end

local metadata = { methods = Metadata }

--- Whether `t` is plain, or wrapped only by `grad`, `jvp` and `vmap`, which leave a tensor's meaning as it is.
---@param t moth.Tensor
---@return boolean
function metadata.is_ordinary(t)
  local handlers = rawget(t, "_handlers")
  if not handlers then return true end
  local is_transform = handlers.kind == "level" and (handlers.key.recorder or handlers.name == "vmap")
  local inner = is_transform and rawget(t, "inner")
  return inner and inner:layout() == "strided" and metadata.is_ordinary(inner) or false
end

local is_ordinary = metadata.is_ordinary

--- A tensor's signature; 0 if it has none.
---@param t moth.Tensor
---@return integer
function metadata.signature(t)
  if tensor.sizes then return 0 end -- two shapes may be alike only for a trace's examples
  return (not rawget(t, "_handlers") or is_ordinary(t)) and inspect(state, t._handle, ASK_SIGNATURE) or 0
end

local signature_of = metadata.signature

local MOST_KNOWN = 1024
local known, known_count = {}, 0

---@param t moth.Tensor
---@param signature integer
---@return moth.Metadata
local function new(t, signature)
  if tensor.is_freed(t) then tensor.reject(t, "autograd") end
  local sizes = t:shape()
  for dim = 1, rawget(t, "_handlers") and #sizes or 0 do
    sizes[dim] = t:size(dim) -- which raises for a ragged dimension
  end
  local made = setmetatable({
    signature = signature > 0 and signature or -1,
    sizes = sizes,
    count = t:numel(),
    options = { dtype = t:dtype(), device = t:device() },
    bytes = t:element_size(),
    is_float = t:is_floating_point(),
    layout_name = t:layout(),
  }, METATABLE)
  if signature <= 0 then return made end
  if known_count == MOST_KNOWN then
    known, known_count = {}, 0
  end
  known[signature], known_count = made, known_count + 1
  return made
end

jit.off(new)

local ZEROS, ONES = ops.find("autograd", "zeros"), ops.find("autograd", "ones")

--- A tensor of zeros or ones. The call is boxed here, as reading named arguments would take as long as the op.
---@param like moth.Metadata
---@param value 0|1
---@return moth.Tensor
function metadata.filled(like, value)
  local arguments = { like.sizes, like.options.dtype, like.options.device }
  local call = setmetatable(arguments, value == 0 and ZEROS or ONES) --[[@as moth.Call]]
  return (call:forward())
end

---@param t moth.Tensor
---@return moth.Metadata
function metadata.of(t)
  local signature = signature_of(t)
  return known[signature] or new(t, signature)
end

return metadata
