--- Gives the named or the nested wrapper its fallback and its methods. A decomposition may lose names or assume rows of
--- one length, so `handle` also gets the calls that another key is about to decompose.
local moth = require("moth")

jit.off(true, true)

---@param key moth.Wrapper
---@param handle fun(call: moth.Call): any returns nil to have the op decomposed
---@param methods table<string, any>
---@param guarded string the methods that first call `check_self(t, name)`, separated by spaces
---@param check_self fun(t: any, method: string)
return function(key, handle, methods, guarded, check_self)
  for name in guarded:gmatch("%S+") do
    local method = methods[name]
    methods[name] = function(t, ...)
      check_self(t, name)
      return (method(t, ...))
    end
  end
  function methods.decompose(_, call)
    local is_call = type(call) == "table" and type(call.forward) == "function"
    if not is_call then moth.raise("decompose: needs a call, got a %s", type(call)) end
    return (handle(call))
  end
  local function fallback(_, call)
    local result = handle(call)
    if result == nil and call.op.tags.composite then return call:decompose() end
    return result
  end
  key:update({ fallback = fallback, methods = methods })
end
