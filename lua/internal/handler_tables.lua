--- A **key** is a mode, a wrapper, autograd or a backend. Its **handler table** holds its Lua handlers, by op.
--- C chooses the key for a call, and knows only which ops each key handles.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local new_table = require("table.new")
local ops = require("moth.internal.ops")

---@alias moth.Handler fun(self: any, call: moth.Call): any

---@class moth.Registered
---@field handler moth.Handler|table the table is `fallthrough`
---@field origin any the function as the user wrote it

--- A handler table is the metatable of the key that scripts hold, so the key's own fields are free for its state.
---@class moth.HandlerTable
---@field name string
---@field kind "backend"|"autograd"|"wrapper"|"level"|"mode"|"composite"
---@field key table? what handlers get as `self`
---@field native userdata?
---@field is_shared boolean? a native library added it
---@field removed boolean? the native library has removed it again
---@field below_autograd boolean?
---@field batch_dims integer how many of the first dimensions of what they wrap a wrapper's tensors hide
---@field by_op table<integer, moth.Handler> the handlers in force, by the op's id
---@field fallback (moth.Handler|table)?
---@field named table<string, moth.Handler|table> the `ops` of its definition
---@field defaults table<string, moth.Handler>? for the ops that `named` lacks
---@field tensors table|false|nil the fields that hold a wrapper's tensors, as a list and a set; see held.lua
---@field declared_tensors string[]|false|nil as its definition has them
---@field stacks table<integer, moth.Registered[]> what libraries have registered, newest last
---@field methods table<string, any> of a wrapper's tensors
---@field __index table?
---@field keeps_scans boolean? the key takes a scan as one op; see graph/scan/op.lua
---@field rehearses boolean? the key records a scan's body, and forwards nothing

local handler_tables = {
  --- As a mode's handler or fallback, lets the call pass the mode at no cost.
  fallthrough = setmetatable({}, { __tostring = function() return "moth.fallthrough" end }),
  --- Every handler table that is alive, by the number of its key.
  ---@type table<number, moth.HandlerTable>
  all = native.handler_tables,
  ---@type moth.HandlerTable[]
  backends = {},
  --- The handler tables of native keys, by address.
  ---@type table<lightuserdata, moth.HandlerTable>
  shared = {},
}

local C = native.constants
local NONE, SCRIPT, FALLTHROUGH = C.HANDLER_NONE, C.HANDLER_SCRIPT, C.HANDLER_FALLTHROUGH

---@return integer
local function kind_of(handler)
  return handler == handler_tables.fallthrough and FALLTHROUGH or handler and SCRIPT or NONE
end

--- The shared empty `named` and `methods`. Sharing is safe, as those fields are replaced whole and never changed.
local NOTHING = {}

---@param kind string
---@param name string
---@param below moth.HandlerTable?
---@param address lightuserdata? of a native key
---@return moth.HandlerTable
function handler_tables.new(kind, name, below, address)
  local handlers = new_table(0, 16) -- a transform makes one for each call, and growing it would double that cost
  handlers.kind, handlers.name, handlers.batch_dims = kind, name, 0
  handlers.by_op, handlers.named, handlers.stacks, handlers.methods = {}, NOTHING, {}, NOTHING
  handlers.below_autograd = below and (below.kind == "autograd" or below.below_autograd)
  if kind ~= "composite" then handlers.native = native.key(handlers, kind, name, below and below.native, address) end
  return handlers
end

handler_tables.composites = handler_tables.new("composite", "composite")
handler_tables.autograd = handler_tables.new("autograd", "autograd")

---@type fun(backend: moth.HandlerTable)[]
local equippers = {}

--- Calls `equip` for each backend, and for each that is added later.
---@param equip fun(backend: moth.HandlerTable)
function handler_tables.each_backend(equip)
  equippers[#equippers + 1] = equip
  for _, backend in ipairs(handler_tables.backends) do
    equip(backend)
  end
end

--- Gives each native key a handler table, and notes which keys have been removed.
function handler_tables.catch_up()
  local backends, added = {}, {}
  for _, row in ipairs(native.shared_keys()) do
    local handlers = handler_tables.shared[row.address]
    if not handlers then
      handlers = handler_tables.new(row.kind, row.name, nil, row.address)
      handler_tables.shared[row.address], handlers.is_shared, handlers.below_autograd = handlers, true, row.is_low
      added[#added + 1] = handlers
    end
    handlers.removed = row.removed
    if handlers.kind == "backend" and not row.removed then backends[#backends + 1] = handlers end
  end
  handler_tables.backends = backends
  for _, handlers in ipairs(added) do
    for _, equip in ipairs(handlers.kind == "backend" and not handlers.removed and equippers or {}) do
      equip(handlers)
    end
  end
end

handler_tables.catch_up()

--- The handler table of a mode, a wrapper or autograd; nil for any other value.
---@param key any
---@return moth.HandlerTable?
function handler_tables.of(key)
  local handlers = getmetatable(key)
  if type(handlers) == "table" and rawequal(rawget(handlers, "key"), key) then return handlers end
end

--- The handler tables that a key, or a name, stands for.
---@param key any
---@return moth.HandlerTable[]
function handler_tables.find(key)
  if type(key) ~= "string" then return { handler_tables.of(key) } end
  native.catch_up()
  local found = {}
  for _, handlers in entries(handler_tables.all) do
    if handlers.name == key and not handlers.removed then found[#found + 1] = handlers end
  end
  return found
end

--- Raises for a native mode or wrapper, which all states share.
---@param handlers moth.HandlerTable
---@param caller string
function handler_tables.check_scripted(handlers, caller)
  if handlers.is_shared and handlers.kind ~= "backend" then
    errors.raise("%s: the %s '%s' is native, so only native code can do that", caller, handlers.kind, handlers.name)
  end
end

--- The handler for an op: a library's newest, or else the key's own, by overload and then by name.
---@param handlers moth.HandlerTable
---@param op moth.Op
---@return moth.Registered?
function handler_tables.registered(handlers, op)
  local stack = handlers.stacks[op.id]
  if stack and stack[1] then return stack[#stack] end
  local own = handlers.named[op.name .. "." .. op.overload] or handlers.named[op.name]
  own = own or handlers.defaults and handlers.defaults[op.name]
  return own and { handler = own, origin = own }
end

--- Tells C which kind of handler an op now has.
---@param handlers moth.HandlerTable
---@param op moth.Op
function handler_tables.refresh(handlers, op)
  local registered = handler_tables.registered(handlers, op)
  local handler = registered and registered.handler
  local is_native = handlers == handler_tables.composites and native.has_composite(op.id)
  -- A native composite with a derivative is decomposed in Lua, which keeps the derivative from being lost.
  native.set_handler_kind(handlers.native, op.id, kind_of(handler or is_native and op.tags and op:has_derivative()))
  handlers.by_op[op.id] = handler --[[@as moth.Handler]]
  if handlers ~= handler_tables.composites then return end
  op.is_composite = (handler or is_native) and true or nil
  if op.tags then op.tags.composite = op.is_composite end
end

--- Replaces the handlers of a key's definition.
---@param handlers moth.HandlerTable
---@param named table<string, moth.Handler|table>
function handler_tables.set_handlers(handlers, named)
  local before = handlers.named
  handlers.named = named
  for _, changed in ipairs({ before, named }) do
    for name in entries(changed) do
      for _, op in ipairs(ops.matching(name)) do
        handler_tables.refresh(handlers, op)
      end
    end
  end
end

---@param handlers moth.HandlerTable
---@param fallback (moth.Handler|table)?
function handler_tables.set_fallback(handlers, fallback)
  handlers.fallback = fallback
  native.set_handler_kind(handlers.native, nil, kind_of(fallback))
end

return handler_tables
