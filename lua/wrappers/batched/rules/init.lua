--- The batching rules of the built-in ops, by name. A pointwise op needs none, and nor does a composite.
---@type table<string, moth.BatchingRule>
local rules = {}

for _, family in ipairs({ "copies", "views", "reductions", "index", "products", "networks" }) do
  require("moth.wrappers.batched.rules." .. family)(rules)
end

return rules
