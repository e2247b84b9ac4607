--- The tensors whose elements a graph holds. Each lies in a **cell** with its version, which the nodes that save it
--- share. A write that autograd records first moves a copy into the cell, so a saved tensor may be overwritten. After
--- any other write the version differs, and a rule that uses the elements raises.
---
--- A tensor is **exposed** if the host or a script has a pointer to its elements, and so can write them without a
--- version bump. Its cell gets a copy at once. See also src/core/exposure.h.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

local deep_version, is, is_freed, rawget, rawset = tensor.deep_version, tensor.is, tensor.is_freed, rawget, rawset
local inspect, state, C = native.inspect, native.state, native.constants
local ASK_WATCHED_VERSION, ASK_SAVED_VERSION, ASK_SCOPE = C.ASK_WATCHED_VERSION, C.ASK_SAVED_VERSION, C.ASK_SCOPE

--- The tensor, its version, and who saved it: 0 for `backward`, or else a level's number. Each moves only its own
--- cells, since a copy has the history that the keys below it give. A cell of a checkpoint has none of these, and leads
--- to the real one.
---@class moth.Cell
---@field [1] moth.Tensor
---@field [2] integer
---@field [3] integer
---@field resolve (fun(cell: moth.Cell): moth.Cell)?
---@field err string? why the tensor has gone
---@field cell moth.Cell?
---@field region moth.Region?

local Cell, WEAK = {}, { __mode = "k" }

local saved = {
  Cell = Cell,
  --- While a checkpoint is running, gives what a node holds in place of a cell.
  ---@type (fun(cell: moth.Cell): moth.Cell)?
  intercept = nil,
}

--- Whether a tensor is exposed, or a wrapper's tensor holds one that is.
---@param t moth.Tensor
---@return boolean
local function is_exposed(t)
  if not rawget(t, "_handlers") then return (is(t, "exposed", "autograd")) end
  for name, value in entries(t) do
    if not tensor.is_reserved(name) and tensor.is_tensor(value) and not is_freed(value) then
      if name == "inner" and is_exposed(value) or is(value, "exposed", "autograd") then return true end
    end
  end
  return false
end

--- The last copy of each exposed view, by its address and strides, for as long as a graph holds the copy.
---@type table<string, moth.Tensor>
local last_copies = setmetatable({}, { __mode = "v" })

--- Copies an exposed tensor, or reuses the last copy of an equal view if the elements are unchanged, so that a loop
--- holds one copy of a weight. A copy that a trace or autograd records is always new.
---@param t moth.Tensor
---@return moth.Tensor
local function copy_of_exposed(t)
  local is_recorded = tensor.is_watched or t:requires_grad() and native.is_grad_enabled()
  local is_contiguous = t:is_contiguous()
  if is_recorded or rawget(t, "_handlers") or not is_contiguous and t:layout() ~= "strided" then return t:clone() end
  local view = ("%s %d"):format(tostring(native.data(state, t._handle)), t:numel())
  if t:ndim() > 1 then view = view .. " " .. table.concat(t:strides(), " ") end
  local last, elements = last_copies[view], is_contiguous and t or t:contiguous()
  if last and not is_freed(last) and native.same_bytes(elements, last) then
    if not is_contiguous then elements:free() end
    return last
  end
  last = is_contiguous and t:clone() or elements
  last_copies[view] = last
  return last
end

--- Lists a cell at the base of its tensor, unless that is a leaf, to which no write is recorded.
---@param cell moth.Cell
---@param base moth.Tensor
local function list_at(cell, base)
  local node = rawget(base, "_node")
  if node and node.leaf then return end
  local cells = rawget(base, "_cells") or setmetatable({}, WEAK)
  rawset(base, "_cells", cells)
  cells[cell] = true
end

--- The cell of a tensor that is not exposed. A tensor has its latest cell as `_saved`, and its base lists the others.
---@param t moth.Tensor
---@param owner integer
---@return moth.Cell
function saved.unexposed(t, owner)
  local cell, version = rawget(t, "_saved"), deep_version(t, ASK_SAVED_VERSION)
  if not cell or cell[2] ~= version or cell[3] ~= owner then
    local base = rawget(t, "_base")
    if cell and cell[2] == version and not base then list_at(cell, t) end
    cell = setmetatable({ t, version, owner }, Cell)
    rawset(t, "_saved", cell)
    if base then list_at(cell, base) end
  end
  return saved.intercept and saved.intercept(cell) or cell
end

--- The cell of any tensor.
---@param t moth.Tensor
---@param owner integer
---@return moth.Cell
function saved.of(t, owner) return (saved.unexposed(is_exposed(t) and copy_of_exposed(t) or t, owner)) end

--- A cell for rules that run at once, before anything is written.
---@param t moth.Tensor
---@return moth.Cell
function saved.briefly(t) return (setmetatable({ t, deep_version(t) }, Cell)) end

--- Whether a graph may hold elements of `base`, or of a view of it.
---@param base moth.Tensor
---@return boolean
function saved.has_cells(base) return (rawget(base, "_saved") or rawget(base, "_cells")) and true or false end

---@param cell moth.Cell
local function move_to_copy(cell)
  local t = cell[1]
  if not t then return end
  if rawget(t, "_saved") == cell then rawset(t, "_saved", nil) end
  if is_freed(t) or deep_version(t) ~= cell[2] then return end
  local copy = t:clone()
  if inspect(state, t._handle, ASK_SCOPE) ~= inspect(state, copy._handle, ASK_SCOPE) then copy:keep() end
  cell[1], cell[2] = copy, deep_version(copy, ASK_SAVED_VERSION)
end

--- Copies what an owner's graphs hold of `base` and its views, before a write to any of them.
---@param base moth.Tensor
---@param owner integer
function saved.preserve(base, owner)
  local latest, others = rawget(base, "_saved"), rawget(base, "_cells")
  if latest and latest[3] == owner then move_to_copy(latest) end
  if not others then return end
  local remaining
  for cell in entries(others) do
    if cell[3] == owner then
      move_to_copy(cell)
    else
      remaining = rawset(remaining or setmetatable({}, WEAK), cell, true)
    end
  end
  rawset(base, "_cells", remaining)
end

--- A placeholder for a saved tensor that was modified in place. A rule may read its shape; using its values raises.
local Changed = moth.wrapper({
  name = "changed",
  fallback = function(self, call)
    if call.op.tags.factory then return call:decompose() end
    for _, t in ipairs(call:tensors()) do
      if self:is(t) then errors.raise("%s needs a tensor that has been changed in place since", t.user) end
    end
  end,
})

---@param cell moth.Cell
---@param caller string
---@param name string
---@return moth.Tensor
local function checked_value(cell, caller, name)
  while cell.resolve do
    cell = cell:resolve()
  end
  local t = cell[1] or errors.raise("%s: %s", caller, cell.err)
  if is_freed(t) then
    errors.raise("%s: a tensor that %s saved was freed; keep() it, or do not free() it", caller, name)
  end
  if deep_version(t) == cell[2] then return t end
  return Changed:new({ shape = t:shape(), dtype = t:dtype(), device = t:device() }, { user = caller .. ": " .. name })
end

--- The tensor in a cell, for a rule of the op `name`.
---@param cell moth.Cell
---@param caller string
---@param name string
---@return moth.Tensor
function saved.value(cell, caller, name)
  local t = cell[1]
  if t and not rawget(t, "_handlers") and inspect(state, t._handle, ASK_WATCHED_VERSION) == cell[2] then return t end
  return (checked_value(cell, caller, name))
end

return saved
