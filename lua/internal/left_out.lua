--- In a build with only the core scripts, stands in for the others, so that an error says why they are missing.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local library = require("moth.internal.library")
local ops = require("moth.internal.ops")

for name in native.left_out_modules:gmatch("%S+") do
  package.preload["moth." .. name] = function()
    package.loaded["moth." .. name] = nil -- or the next `require` would only say that this one failed
    errors.raise("moth.%s was left out of this build of Moth; build it with SCRIPTS=all", name)
  end
end

for name in native.left_out_composites:gmatch("%S+") do
  ops.left_out[name] = true
  if not name:find(".", 1, true) and not ops.sets[name] then
    local function refuse() errors.raise("%s: this op was left out of this build of Moth; add it to OPS", name) end
    library.publish_core(name, refuse)
  end
end
