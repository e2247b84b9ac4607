local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local native = require("moth.internal.native")

--- Opens a C library on the first use of one of its functions. They are found by address, so nothing is declared in
--- the state's one FFI namespace, where the host may have its own declarations of them.
---@param name string for the error if it is absent
---@param sonames string[] its releases that have these functions
---@param types table<string, string> the C type of each function
---@return table<string, any>
return function(name, sonames, types)
  local function open(soname)
    local functions = {}
    for symbol, ctype in entries(types) do
      local address, reason = native.find_symbol(soname, symbol)
      if not address then return nil, reason end
      functions[symbol] = ffi.cast(ctype, address)
    end
    return functions
  end

  return setmetatable({}, {
    __index = function(library, symbol)
      local reasons = {}
      for i, soname in ipairs(sonames) do
        local functions, reason = open(soname)
        if functions then return setmetatable(library, { __index = functions })[symbol] end
        reasons[i] = reason
      end
      errors.raise("this format needs the library %s; install it (%s)", name, table.concat(reasons, "; "))
    end,
  })
end
