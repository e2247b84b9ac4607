--- The factories.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local builtins = {} ---@type table<string, moth.Builtin>

local OPTIONS = "*, dtype? dtype=None, device? device=None) -> Tensor"

builtins.empty = { sandbox = "zeros" }
builtins.zeros =
  { composite = function(shape, dtype, device) return moth.full(shape, 0, { dtype = dtype, device = device }) end }
builtins.ones =
  { composite = function(shape, dtype, device) return moth.full(shape, 1, { dtype = dtype, device = device }) end }

builtins.eye = {}

function builtins.eye.composite(n, m, dtype, device)
  local least = size_math.min(n, m or n)
  if least < 0 then errors.raise("a size cannot be negative, got %.0f", least) end
  local options = { device = device }
  return moth.range(1, n, options):view({ n, 1 }):eq(moth.range(1, m or n, options)):to(dtype or "float32")
end

local function full_like(x, value, dtype, device)
  if not dtype then errors.check_no_fraction("full_like", value, x:dtype()) end
  return moth.full(x:shape(), value, { dtype = dtype or x:dtype(), device = device or x:device() })
end

for _, name in ipairs({ "empty", "zeros", "ones", "full" }) do
  builtins[name .. "_like"] = {
    schema = "(Tensor x, " .. (name == "full" and "Scalar fill_value, " or "") .. OPTIONS,
    tags = name == "empty" and "factory uninitialized" or "factory",
    composite = name == "full" and full_like or common.like(name),
    vjp = false,
    vmap = kits.stacked,
    named = kits.same_names,
    nested = kits.on_values,
  }
end
builtins.zeros_like.schema, builtins.zeros_like.tags = nil, nil -- it has a row in C's op table
builtins.empty_like.sandbox = "zeros_like"

return builtins
