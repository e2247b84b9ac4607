--- The methods of a **boxed call**, which is an op with its arguments as a handler gets them; and `moth.map`.
local entries = require("moth.internal.entries")
local blocks = require("moth.internal.blocks")
local dispatch = require("moth.internal.dispatch")
local errors = require("moth.internal.errors")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")
local ops = require("moth.internal.ops")
local results = require("moth.internal.results")

local getmetatable, setmetatable, rawget, type = getmetatable, setmetatable, rawget, type
local Tensor = native.Tensor

--- The arguments are `call[1]` to `call[call.n]`, in schema order, with defaults filled in.
---@class moth.Call
---@field op moth.Op
---@field n integer
---@field _written table?
---@field [integer] any
local Call = ops.call_methods

Call.forward = dispatch.forward

local function check_self(self, method)
  local op = getmetatable(self)
  errors.check_self(type(op) == "table" and op.tensor_args and self, method)
end

---@param name string
---@return any
function Call:arg(name)
  check_self(self, "arg")
  for i, arg in ipairs(self.op.args) do
    if arg.name == name then return self[i] end
  end
  self:error("there is no argument %s in %s", errors.show(name), self.op.schema)
end

--- The tensors among the arguments, those in lists too.
---@return moth.Tensor[]
function Call:tensors()
  check_self(self, "tensors")
  local found = {}
  for _, i in ipairs(getmetatable(self).tensor_args) do
    local arg = self[i]
    if getmetatable(arg) == Tensor then
      found[#found + 1] = arg
    elseif type(arg) == "table" then
      for _, item in ipairs(arg) do
        if getmetatable(item) == Tensor then found[#found + 1] = item end
      end
    end
  end
  return found
end

--- Runs the composite. If that returns an argument, the view that replaces it is made here, inside the decomposition,
--- so that the key which is handling the call, such as autograd, sees the view op.
---@param boxed moth.Call
local function decompose(boxed)
  local result = dispatch.decompose(boxed)
  local is_own = getmetatable(boxed).returns_new_tensor and results.is_among(boxed, result)
  return is_own and results.distinct(result, false) or result
end

--- Runs a composite op's decomposition, whose ops are dispatched from the key that is handling this call.
---@return any
function Call:decompose()
  check_self(self, "decompose")
  if not self.op.tags.composite then self:error("it is a primitive, and has no decomposition") end
  local id, body = getmetatable(self).id, decompose
  native.check(id, self)
  if self.op:has_derivative() then
    body = dispatch.keeping_derivative(native.handler_tables[native.handling(id) or 0], decompose)
  end
  local stack, depth = native.resume(id)
  if not depth then return (body(self)) end
  return (blocks.run(stack, depth, nil, body, self))
end

--- Checks the call, and describes its result without running it.
---@return any description a moth.Description, or a list of them
function Call:infer()
  check_self(self, "infer")
  if self.n <= 4 then return (self.op:infer(self[1], self[2], self[3], self[4])) end -- unpack would end a trace
  return (self.op:infer(unpack(self, 1, self.n)))
end

--- Raises an error that names the op, at the line that called it.
---@param format string
function Call:error(format, ...)
  check_self(self, "error")
  errors.raise("%s: %s", self.op.name, errors.text("error", format, ...))
end

--- The script line that called the op, as "file:line".
---@return string
function Call.source(_) return errors.position() or "?" end

--- The module that is running, or whose op is being differentiated, and its path from the outermost one.
---@return string? path
---@return moth.nn.Module?
function Call.module(_)
  local place = modules.place and modules.place()
  if place then return place.path, place.module end
  return nil
end

for _, proxy in ipairs({ Call.error, Call.source, Call.decompose, Call.infer }) do
  errors.roles[proxy] = "proxy"
end

local call = {}

--- Copies a tree, as `moth.tree.map` does. Handlers run this for each list of tensors, so it sorts no keys.
---@param seen table<table, table>? the tables that are being copied, in case of a cycle
local function map_table(value, fn, a, b, seen)
  local copy = {}
  if seen then seen[value] = copy end
  for key, item in entries(value) do
    if type(item) == "table" and not getmetatable(item) then
      seen = seen or { [value] = copy }
      copy[key] = seen[item] or map_table(item, fn, a, b, seen)
    else
      copy[key] = call.transform(item, fn, a, b)
    end
  end
  return copy
end

---@param boxed moth.Call
---@param copy table
---@param holds boolean[]
local function map_rest(boxed, copy, holds, fn, a, b)
  for i = 5, #holds do
    copy[i] = boxed[i]
    if holds[i] then copy[i] = call.transform(boxed[i], fn, a, b) end
  end
end

--- The first four arguments are written out, since a loop would keep the handler around it from being compiled.
---@param boxed moth.Call
---@param op moth.Op
---@return moth.Call
local function map_call(boxed, op, fn, a, b)
  local transform, holds = call.transform, op.holds_tensors
  local first, second, third, fourth = rawget(boxed, 1), rawget(boxed, 2), rawget(boxed, 3), rawget(boxed, 4)
  if holds[1] then first = transform(first, fn, a, b) end
  if holds[2] then second = transform(second, fn, a, b) end
  if holds[3] then third = transform(third, fn, a, b) end
  if holds[4] then fourth = transform(fourth, fn, a, b) end
  local copy = { first, second, third, fourth }
  if holds[5] ~= nil then map_rest(boxed, copy, holds, fn, a, b) end
  if op.written_args then copy._written = boxed._written end
  setmetatable(copy, op)
  return copy
end

--- Like `map`, with `fn(t, a, b)`, which saves the caller a closure.
---@param value any
---@param fn fun(t: moth.Tensor, a: any, b: any): any
---@return any
function call.transform(value, fn, a, b)
  if type(value) ~= "table" then return value end
  local metatable = getmetatable(value)
  if metatable == Tensor then return (fn(value, a, b)) end
  if not metatable then return (map_table(value, fn, a, b)) end
  if type(metatable) == "table" and metatable.tensor_args then return (map_call(value, metatable, fn, a, b)) end
  return value
end

---@param t moth.Tensor
---@param fn function
local function apply(t, fn) return (fn(t)) end

--- Copies a call, a plain table or a result, with `fn` applied to each tensor in it.
---@generic T
---@param value T
---@param fn fun(t: moth.Tensor): any
---@return T
function call.map(value, fn)
  errors.check(errors.is_callable(fn), "map", "the second argument", "a function", fn)
  return (call.transform(value, apply, fn))
end

return call
