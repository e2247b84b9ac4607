--- The built-in primitives whose kernels are in Lua. Both work on the host, so one kernel serves every backend.
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")
local library = require("moth.internal.library")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local TAGS, _, HOST = native.tag_names(), native.backends()

local function from_table(data, dtype, device)
  local made = native.from_table(data, dtype)
  return device and device ~= HOST and made:to(device) or made
end

local function to_table(x)
  local dtype = x:dtype()
  local nested = native.to_table(x, dtype == "bool")
  if nested ~= nil then return nested end
  if x:layout() ~= "strided" then x = x:to_dense() end
  if x:device() == "meta" then raise("totable: it needs the elements, which a tensor on meta does not have") end
  local copy = x:to(HOST, dtype, { copy = true })
  nested = native.to_table(copy, dtype == "bool")
  copy:free()
  return nested
end

library.define_builtin(
  "tensor(Any data, *, dtype? dtype=None, device? device=None) -> Tensor",
  TAGS.factory + TAGS.deterministic
)
library.define_builtin("totable(Tensor x) -> Any", TAGS.data_dependent + TAGS.deterministic)

local core = library.open("core", { fragment = true })
handler_tables.each_backend(function(backend)
  core:impl("tensor", backend, from_table)
  core:impl("totable", backend, to_table)
end)
