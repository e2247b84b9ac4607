--- The built-in primitives whose kernels are in Lua. Both work on the host, so one kernel serves every backend.
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")
local library = require("moth.internal.library")
local raise = require("moth.internal.errors").raise

jit.off(true, true)

local _, HOST = native.backends()
local LONGEST_TABLE = 2 ^ 27

local function from_table(data, dtype, device)
  local made = native.from_table(data, dtype)
  return device and device ~= HOST and made:to(device) or made
end

local function to_table(x)
  for dim = 1, x:numel() > LONGEST_TABLE and x:ndim() or 0 do -- C refuses it too, but only after the copy
    if x:size(dim) > LONGEST_TABLE then
      raise("totable: %s is too large for Lua tables", table.concat(x:shape(), "x"))
    end
  end
  if x:layout() ~= "strided" then x = x:to_dense() end
  if x:device() == "meta" then raise("totable: it needs the elements, which a tensor on meta does not have") end
  local dtype = x:dtype() == "int64" and "int64" or "float64"
  local numbers = x:device() == HOST and x:to(dtype, { copy = true }) or x:to(HOST, dtype)
  local nested = native.to_table(numbers, x:dtype() == "bool")
  numbers:free()
  return nested
end

library.define_builtin("tensor(Any data, *, dtype? dtype=None, device? device=None) -> Tensor", { factory = true })
library.define_builtin("totable(Tensor x) -> Any", { data_dependent = true })

local core = library.open("core", { fragment = true })
handler_tables.each_backend(function(backend)
  core:impl("tensor", backend, from_table)
  core:impl("totable", backend, to_table)
end)
