--- What the dispatcher and autograd know of the modules that are running. lua/nn/running.lua fills it in as it loads.

---@class moth.Modules
---@field watchers integer the modes that are on, in any coroutine, and the module calls that began under one
---@field place (fun(): moth.Place?)? where the running module is
---@field label_of_pass (fun(pass: moth.Pass): integer)?
return { watchers = 0 }
