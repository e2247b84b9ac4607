-- examples/count.lua
return require("moth").mode({
  name = "count",
  calls = 0,
  fallback = function(self, call) -- sees every op, forward and backward
    self.calls = self.calls + 1
    return call:forward()
  end,
  report = function(self) print(self.calls .. " ops") end,
})
