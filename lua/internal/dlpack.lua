--- Tensors to and from other libraries, as pointers to DLPack's structs.
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local dlpack = {}

local OPTIONS = { versioned = "boolean" }

---@param t moth.Tensor
---@param options { versioned: boolean? }?
---@return ffi.cdata*
function dlpack.to(t, options)
  local box = ffi.new("void *[1]")
  native.to_dlpack(t, errors.options("to_dlpack", options, OPTIONS).versioned, box)
  return box[0]
end

---@param pointer ffi.cdata*|lightuserdata
---@param options { versioned: boolean? }?
---@return moth.Tensor
function dlpack.from(pointer, options)
  local box, versioned = ffi.new("void *[1]"), errors.options("from_dlpack", options, OPTIONS).versioned
  local is_pointer = (type(pointer) == "cdata" or type(pointer) == "userdata" and not getmetatable(pointer))
    and pcall(function() box[0] = pointer end)
  errors.check(is_pointer, "from_dlpack", "the first argument", "a pointer", pointer)
  -- This may raise, which must leave the pointer with the caller.
  tensor.notify("on_unrepeatable", nil, "calls from_dlpack; call it outside")
  return (native.from_dlpack(box, versioned))
end

return dlpack
