--- Checks for scripts: of values, of derivatives, and of a mode or a wrapper on every op.
local keys = require("moth.testing.keys")

---@class moth.testing
local testing = {
  assert_close = require("moth.testing.close").assert_close,
  gradcheck = require("moth.testing.gradcheck"),
  check_wrapper = keys.check_wrapper,
  check_mode = keys.check_mode,
}

return testing
