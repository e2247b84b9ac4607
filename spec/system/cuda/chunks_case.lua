--- Ops that work in chunks. tools/test.sh runs this file with MOTH_CUDA_PROCESSORS=2, for chunks of 2 MiB on any GPU,
--- and without cuDNN.
local moth = require("moth")
local support = require("spec.system.cuda.support")

local emulator, normal = support.emulator, support.normal

--- The products that an op makes in one chunk, if that is not one.
local PRODUCTS = { attention = 2, attention_backward = 5 }

local function agrees(dtypes, name, ...)
  local before = emulator and emulator.emulated_products
  support.agrees(dtypes, name, ...)
  local in_one_chunk = select(2, dtypes:gsub("%S+", "")) * (PRODUCTS[name] or 1)
  assert(not emulator or emulator.emulated_products - before > in_one_chunk, name .. " has crossed no chunk")
end

describe("on cuda,", function()
  before_each(function() moth.seed(1) end)

  it("a convolution crosses chunks of whole images, and chunks within an image", function()
    for _, shape in ipairs({ { 5, 4, 59, 120 }, { 2, 4, 131, 240 } }) do
      local x, weight, options = normal(unpack(shape)), normal(6, 2, 3, 3), { { 1, 2 }, 1, { 2, 1 }, 2 }
      local grad = moth.randn_like(x:conv2d(weight, nil, unpack(options)))
      agrees("float64 float16", "conv2d", x, weight, normal(6), unpack(options))
      agrees("float64 float16", "conv2d_backward_input", grad, weight, shape, unpack(options))
      agrees("float64 float16", "conv2d_backward_weight", grad, x, 3, unpack(options))
    end
  end)

  it("attention crosses chunks of whole heads, and chunks within a head", function()
    for _, sizes in ipairs({ { 5, 200, 301 }, { 2, 520, 511 } }) do
      local heads, queries, keys = unpack(sizes)
      local query, key, value = normal(heads, queries, 3), normal(heads, keys, 3), normal(heads, keys, 2)
      agrees("float64", "attention", query, key, value, normal(heads, queries, keys):gt(-1), true)
      agrees("float16", "attention_backward", normal(heads, queries, 2), query, key, value, normal(queries, keys), true)
    end
  end)
end)
