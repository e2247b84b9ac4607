--- `pairs`, under another name. LuaJIT gives a loop over `pairs` or `next` a bytecode of its own, and in some
--- releases, Debian 12's among them, such a loop can skip entries once the compiler has worked on it. The parser
--- goes by the name, so this one gets the ordinary loop. luacheck refuses `pairs` in the runtime.
---@type fun(t: table): (fun(t: table, key: any): any, any), table
return pairs
