--- The ops under the `quantized` wrapper. They know no such tensors, only their blocks, whose format is in
--- backends/cpu/quantized_format.h.
local common = require("moth.builtins.support.common")
local kits = require("moth.builtins.support.kits")
local moth = require("moth")

jit.off(true, true)

local batch = kits.batch

local builtins = {} ---@type table<string, moth.Builtin>

local FOUR_BIT_LEVELS = { -127, -104, -77, -57, -42, -30, -19, -9, 0, 9, 19, 30, 41, 55, 73, 99 }

builtins.quantize = { vmap = kits.stacked, lacks = "named nested flops" }

builtins.dequantize = { vmap = kits.stacked, lacks = "named nested flops autocast" }

--- The bfloat16 numbers that have these low and high bytes.
local function bfloat16_of(low, high)
  local bits = high % 128 * 256 + low
  local exponent, fraction = (bits / 128):floor(), bits % 128 / 128
  local size = (fraction + exponent:gt(0)) * (exponent:clamp(1, 254) - 127):exp2()
  size = moth.where(exponent:eq(255), (1 - fraction:ceil()) * math.huge, size)
  return moth.where(high:ge(128), -size, size)
end

function builtins.dequantize.composite(blocks, width, dtype)
  local out = moth.op("dequantize"):infer(blocks, width, dtype)
  local length = blocks:size(-1) - 2
  local codes, scales = blocks:narrow(-1, 1, length), blocks:narrow(-1, length + 1, 2):to("float32")
  if length == 32 then
    codes = codes:to("int8")
  else
    codes = moth.cat({ codes % 16, codes:floor_divide(16) }, -1):to("int32") + 1
    local levels = moth.tensor(FOUR_BIT_LEVELS, { dtype = "int8", device = blocks:device() })
    codes = levels:index_select(1, codes:flatten()):view(codes:shape())
  end
  local elements = codes * bfloat16_of(scales:narrow(-1, 1, 1), scales:narrow(-1, 2, 1))
  return elements:flatten(-2):narrow(-1, 1, width):to(out.dtype):contiguous()
end

builtins.quantized_linear = {
  vjp = {
    x = function(grad, _, x, blocks)
      local weight = moth.dequantize(blocks, x:size(-1), { dtype = grad:dtype() })
      return grad:matmul(weight)
    end,
    bias = common.same,
  },
  flops = function(out, x) return 2 * out:numel() * x:size(-1) end,
  lacks = "named nested",
}

function builtins.quantized_linear.composite(x, blocks, bias)
  moth.op("quantized_linear"):infer(x, blocks, bias)
  local wide = common.widened(x)
  local weight = moth.dequantize(blocks, x:size(-1), { dtype = wide:dtype() })
  return common.narrowed(wide:linear(weight, bias and common.widened(bias)), x:dtype())
end

function builtins.quantized_linear.vmap(level, call)
  local x, blocks, bias = call[1], call[2], call[3]
  batch.infer(level, call)
  if level:is(blocks) or level:is(bias) then return call:decompose().inner end
  return moth.quantized_linear(x.inner, blocks, bias)
end

return builtins
