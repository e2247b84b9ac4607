--- Checks for scripts: of values, of derivatives, and of a mode or a wrapper on every op.
local layers = require("moth.testing.layers")

---@class moth.testing
local testing = {
  assert_close = require("moth.testing.close").assert_close,
  gradcheck = require("moth.testing.gradcheck"),
  check_wrapper = layers.check_wrapper,
  check_mode = layers.check_mode,
}

return testing
