--- A **scope** is a block that frees the tensors which it made, except the **survivors**: its results, the tensors that
--- were kept, and all that those reach. A **holder** is a tensor that has come to reach others since it was made.
local entries = require("moth.internal.entries")
local blocks = require("moth.internal.blocks")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local xpcall, rawget, select, type = xpcall, rawget, select, type
local Tensor, shim, enter_scope, leave_scope = native.Tensor, blocks.shim, native.enter_scope, native.leave_scope

local may_outlive, state, keep_frames = native.may_outlive, native.state, native.keep_frames

local scope = {
  --- Ticks as a scope opens, and as autograd makes a node. A table whose metatable has the field `is_stamped` never
  --- changes, and has this time as its first item. It holds nothing of a later scope, which need not search it.
  clock = 0,
  --- Whether any `moth.scope` is open, in any coroutine.
  is_open = false,
}

--- The holders noted while a scope was open. Each is stored at the number of its last note, so that a scope searches
--- only those noted since it opened.
---@type table<integer, moth.Tensor>, table<moth.Tensor, integer>, integer
local holders, last_notes, notes = setmetatable({}, { __mode = "v" }), setmetatable({}, { __mode = "k" }), 0

--- Notes that `t` now reaches tensors that it did not reach when it was made.
---@param t moth.Tensor
function scope.note_holder(t)
  if not scope.is_open then return end
  notes = notes + 1
  if last_notes[t] then holders[last_notes[t]] = nil end
  holders[notes], last_notes[t] = t, notes
end

--- Notes that `t` no longer reaches any tensor that it did not reach when it was made.
---@param t moth.Tensor
function scope.drop_holder(t)
  if last_notes[t] then holders[last_notes[t]] = nil end
end

--- Notes that `t`, which is new, reaches `held`. That matters only if `t` may outlive the scope of `held`.
---@param t moth.Tensor
---@param held moth.Tensor
function scope.note_link(t, held)
  if scope.is_open and may_outlive(state, t._handle, held._handle) then scope.note_holder(t) end
end

--- Whether a view's base has no part in a graph. A scope then frees it, so that the view alone holds their storage.
---@param base moth.Tensor
---@return boolean
local function is_idle(base)
  return not (rawget(base, "_node") or rawget(base, "_handlers") or rawget(base, "_shadows") or rawget(base, "_base"))
end

--- Lists the handles of all tensors that the tables in `pending` reach.
---@param pending table[]
---@param opened_at integer
---@param keeping boolean? the tensors are all about to leave their scopes
---@return number[]
local function reachable(pending, opened_at, keeping)
  local handles, seen, count = {}, {}, #pending
  while count > 0 do
    local value = pending[count]
    count = count - 1
    local metatable = getmetatable(value)
    local is_stamped = type(metatable) == "table" and rawget(metatable, "is_stamped")
    if not seen[value] and not (is_stamped and (value[1] < opened_at or value.is_kept)) then
      seen[value] = true
      if is_stamped and keeping then value.is_kept = true end
      local is_tensor = metatable == Tensor
      if is_tensor and not tensor.is_freed(value) then
        handles[#handles + 1] = tensor.adopt(value)._handle -- it may be leaving its scope for the collector
      end
      for key, item in entries(value) do
        if type(item) == "table" and not (is_tensor and (key == "_handlers" or key == "_base" and is_idle(item))) then
          pending[count + 1], count = item, count + 1
        end
        if type(key) == "table" then
          pending[count + 1], count = key, count + 1
        end
      end
    end
  end
  return handles
end

--- The tables among the arguments. Nil if there is none, so that a scope which returns plain values allocates nothing.
---@return table[]?
local function tables_among(...)
  local tables
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if type(value) == "table" then
      tables = tables or {}
      tables[#tables + 1] = value
    end
  end
  return tables
end

--- The tables among a scope's results, and the tensors from outside that may hold some of its own.
---@return table[]?
local function roots_of(id, notes_before, ...)
  local roots = tables_among(...)
  for i = notes_before + 1, notes do
    local holder = holders[i]
    if holder and native.outlives(holder._handle, id) then
      roots = roots or {}
      roots[#roots + 1] = holder
    end
  end
  return roots
end

--- A coroutine's scope may end inside a scope that opened after it. The later scope inherits its survivors, and so must
--- search from as far back. This table has the marks to start from, by the later scope's id.
---@type table<integer, { opened_at: integer, notes_before: integer }>
local inherited = {}

---@param id integer
---@param opened_at integer
---@param notes_before integer
---@return integer opened_at
---@return integer notes_before
local function earliest(id, opened_at, notes_before)
  local marks = inherited[id]
  if not marks then return opened_at, notes_before end
  return math.min(opened_at, marks.opened_at), math.min(notes_before, marks.notes_before)
end

---@param ok boolean
local function finish(stack, depth, id, opened_at, notes_before, ok, ...)
  local is_out_of_order = stack or inherited[id]
  if is_out_of_order then
    opened_at, notes_before = earliest(id, opened_at, notes_before)
    inherited[id] = nil
  end
  local roots = (select("#", ...) > 0 or notes > notes_before) and roots_of(id, notes_before, ...)
  local is_any_open, outer = leave_scope(stack, depth, roots and reachable(roots, opened_at))
  scope.is_open = is_any_open
  if is_out_of_order and outer ~= 0 then
    opened_at, notes_before = earliest(outer, opened_at, notes_before)
    inherited[outer] = { opened_at = opened_at, notes_before = notes_before }
  end
  if notes > 0 and not scope.is_open then
    notes = 0
    for holder, i in entries(last_notes) do
      holders[i], last_notes[holder] = nil, nil
    end
  end
  if not ok then errors.rethrow(...) end
  return ...
end

--- Calls `fn`, and frees the tensors that were made meanwhile, except for its results, those that were kept, and
--- what a survivor reaches.
---@param fn function
---@return any ...
function scope.scope(fn, ...)
  if type(fn) ~= "function" then errors.check(errors.is_callable(fn), "scope", "the first argument", "a function", fn) end
  local stack, depth, id = enter_scope()
  local opened_at = scope.clock + 1
  scope.clock, scope.is_open = opened_at, true
  return finish(stack, depth, id, opened_at, notes, xpcall(shim, keep_frames, fn, ...))
end

--- Takes the tensors that the values reach out of their scopes, and returns the values.
---@return any ...
function scope.keep(...)
  for _, handle in ipairs(reachable(tables_among(...) or {}, 0, true)) do
    native.keep(handle)
  end
  return ...
end

local function keep_all(...)
  if scope.is_open then scope.keep(...) end
  return ...
end

--- Calls `fn` outside every scope: what it makes, and what its results reach, is left to the collector.
---@param fn function
---@return any ...
function scope.unscoped(fn, ...)
  errors.check(errors.is_callable(fn), "unscoped", "the first argument", "a function", fn)
  local stack, depth = native.enter_unscoped()
  return keep_all(blocks.run(stack, depth, nil, fn, ...))
end

--- Leaves the tensor, and what it reaches, to the collector instead of any scope.
---@param t moth.Tensor
---@return moth.Tensor t
function tensor.methods.keep(t)
  native.check_tensor(t, "keep")
  if rawget(t, "_handlers") then scope.note_holder(t) end -- it may yet be given fields
  native.keep(keep_all(t)._handle) -- also outside all scopes, as a compiled function must store it
  return t
end

--- Frees the tensor now. Its storage lasts as long as a view of it does.
---@param t moth.Tensor
function tensor.methods.free(t)
  if not tensor.is_tensor(t) then tensor.reject(t, "free") end
  native.free(t._handle)
  if rawget(t, "_base") then rawset(t, "_base", nil) end
end

return scope
