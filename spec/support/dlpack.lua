--- Round trips through DLPack, on one device.
local busted = require("busted")
local moth = require("moth")

local assert, describe, it = busted.assert, busted.describe, busted.it

local DTYPES = { "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64" }

return function(device)
  for _, options in ipairs({ { versioned = false }, { versioned = true } }) do
    local function round_trip(x) return moth.from_dlpack(moth.to_dlpack(x, options), options) end

    describe(("DLPack%s on %s"):format(options.versioned and ", versioned," or "", device), function()
      it("keeps every dtype and layout", function()
        for _, dtype in ipairs(DTYPES) do
          local x = moth.tensor({ { 0, 1, 2 }, { 3, 0, 5 } }):to(dtype):to(device)
          for _, view in ipairs({ x, x:t(), x[2][3], x[2]:expand({ 2, 3 }), x:narrow(2, 1, 0) }) do
            local y = round_trip(view)
            assert.same(
              { dtype, device, view:strides(), view:totable() },
              { y:dtype(), y:device(), y:strides(), y:totable() }
            )
          end
        end
      end)

      it("shares the elements, beyond the scope of their tensor", function()
        local x = moth.zeros({ 40 }, { device = device })
        round_trip(x):add_(1)
        local pointer = moth.scope(function() return moth.to_dlpack(x + 1, options) end)
        local _ = x * 9
        assert.equal(80, moth.from_dlpack(pointer, options):sum():item())
      end)
    end)
  end
end
