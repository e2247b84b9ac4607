--- What the dispatcher and autograd know of the modules that are running. lua/nn/running.lua fills it in as it loads.

---@class moth.Modules
---@field may_be_watched boolean false only if no mode is on, in any coroutine; the test is free in compiled code
---@field watched_calls integer how many calls of modules have begun under a mode
---@field place (fun(if_watched: boolean?): moth.Place?)? where the running module is
---@field label_of_pass (fun(pass: moth.Pass): integer?)?
return { may_be_watched = false, watched_calls = 0 }
