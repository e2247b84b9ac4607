--- The open blocks that change what a function computes without being a key, such as `functional_call`, the outermost
--- first. A checkpoint enters again those that applied to its first run.

---@class moth.Context
---@field applies fun(): boolean in the running coroutine
---@field enter fun(fn: function, ...: any): ...

---@type moth.Context[]
return {}
