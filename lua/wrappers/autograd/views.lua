--- Writes through views. A view's **window** is where it lies in its base (see Note [Bases] in internal/tensor.lua), as
--- the arguments of `as_strided` for a contiguous tensor like the base, such as the base's gradient. So it does not
--- matter which ops made the view. A write gives the base a new history, and each view of the base is then **rebased**:
--- its history becomes that of a read of its window.
local metadata = require("moth.wrappers.autograd.metadata")
local native = require("moth.internal.native")
local nodes = require("moth.wrappers.autograd.nodes")
local ops = require("moth.internal.ops")
local saved = require("moth.wrappers.autograd.saved")
local tensor = require("moth.internal.tensor")

local inspect, state, ASK_OFFSET = native.inspect, native.state, native.constants.ASK_OFFSET

---@alias moth.Window [integer[], integer[], integer] the sizes, the strides and the offset

local views = {}

--- The message for a tensor whose history cannot be renewed. `%s` is the name of the key that differentiates.
views.OUTDATED = "was changed through another view of its storage, which %s cannot follow: one of the two comes from a "
  .. "library's op, a wrapper or no_grad, or their base was freed or overlaps itself; clone before writing"

--- The base of a view; nil if it has none, or if that has moved to another storage. A plain base without a history may
--- have been freed. A flat tensor over the whole storage then takes its place, as that one's own `_base`.
---@param t moth.Tensor
---@return moth.Tensor?
function views.base_of(t)
  local base = rawget(t, "_base")
  if base and tensor.is_freed(base) then
    if rawget(base, "_node") or rawget(base, "_handlers") then return nil end
    local whole = rawget(base, "_base")
    whole = whole and not tensor.is_freed(whole) and whole or native.whole_storage(t)
    base = whole and rawset(base, "_base", whole:keep()) and whole
  end
  if base and tensor.storage_of(base) == tensor.storage_of(t) then return base end
end

--- A base's dimensions, merged where that changes no address, from the largest stride to the smallest. `step` is the
--- stride in a contiguous tensor.
---@param base moth.Tensor
---@return { size: integer, stride: integer, step: integer }[]
local function runs_of(base)
  local shape, strides, runs, step = native.shape(base), native.strides(base), {}, 1
  for dim = #shape, 1, -1 do
    local inner = runs[#runs]
    if inner and inner.size * inner.stride == strides[dim] then
      inner.size = inner.size * shape[dim]
    elseif shape[dim] > 1 then
      runs[#runs + 1] = { size = shape[dim], stride = strides[dim], step = step }
    end
    step = step * shape[dim]
  end
  table.sort(runs, function(a, b) return a.stride > b.stride end)
  return runs
end

--- Translates a window from the addresses of a base with gaps or another order. Fails if no strides describe it, or if
--- the base's elements share memory.
---@param window moth.Window
---@param base moth.Tensor
---@return moth.Window?
local function made_contiguous(window, base)
  local runs, reached, fits = runs_of(base), {}, true
  local function translated(distance, times)
    local steps = 0
    for i, run in ipairs(runs) do
      local count = math.floor(distance / math.max(run.stride, 1))
      distance, steps, reached[i] =
        distance - count * run.stride, steps + count * run.step, (reached[i] or 0) + count * times
      local below = runs[i + 1]
      fits = fits and reached[i] < run.size and run.stride > (below and (below.size - 1) * below.stride or 0)
    end
    fits = fits and distance == 0
    return steps
  end
  window[3] = translated(window[3], 1)
  for dim, size in ipairs(window[1]) do
    window[2][dim] = size > 1 and translated(window[2][dim], size - 1) or 1
  end
  return fits and window or nil
end

jit.off(runs_of, true)
jit.off(made_contiguous, true)

--- The window of a view; nil if it has none.
---@param view moth.Tensor
---@param base moth.Tensor
---@return moth.Window?
function views.window(view, base)
  if view:layout() ~= "strided" or base:layout() ~= "strided" then return nil end
  local offset = inspect(state, view._handle, ASK_OFFSET) - inspect(state, base._handle, ASK_OFFSET)
  local dynamic = tensor.sizes and tensor.sizes.window(view, base, offset)
  if dynamic then return dynamic end
  local window = { native.shape(view), native.strides(view), view:numel() > 0 and offset or 0 }
  if view:numel() == 0 or tensor.is(base, "contiguous", "autograd") then return window end
  return (made_contiguous(window, base))
end

--- A view of `t` by a window.
---@param t moth.Tensor
---@param window moth.Window
---@return moth.Tensor
function views.through(t, window) return (t:as_strided(window[1], window[2], window[3])) end

local as_strided = ops.find("autograd", "as_strided")

--- The history of a view that is rebased.
---@param history moth.Node of the base
---@param base moth.Tensor
---@param window moth.Window
---@return moth.Node
function views.read(history, base, window)
  local node, at = nodes.blank(1), nodes.EDGES
  node[at], node[at + 1], node[at + 2] = history, metadata.of(base), 1
  local args = { base, window[1], window[2], window[3] }
  return (nodes.keep_arguments(node, as_strided, args, nodes.rules_of(as_strided) or nil, 2, saved.of, 0))
end

--- The plan of a write through a view, whose arguments are the base, the view and the window. It has only an in-place
--- rule for the base, so filling n rows takes a time in proportion to n.
local WRITE = {
  name = "a write through a view",
  op = { arg_count = 3, args = { { name = "base" }, { name = "view" } } },
  by_arg = { false, function(grad, _, _, _, window) return views.through(grad, window):clone() end },
  reads = { [0] = false, false, false, false },
  vjp_ = function(grad, _, window) views.through(grad, window):zero_() end,
  needs_buffer = true,
  is_stamped = true,
}

--- The history of a base after a write through a view.
---@param history moth.Node? of the base until now
---@param base moth.Tensor
---@param written moth.Node? the history of the view after the write
---@param view moth.Tensor
---@param window moth.Window
---@return moth.Node?
function views.write(history, base, written, view, window)
  local node, at = nodes.blank(2), nodes.EDGES
  node[5] = window
  if written then
    node[at], node[at + 1], node[at + 2], at = written, metadata.of(view), 2, at + nodes.EDGE
  end
  if history then
    node[at], node[at + 1], node[at + 2] = history, metadata.of(base), 1
  end
  return (written or history) and nodes.stamp(node, WRITE)
end

--- Whether an op replaces its first argument without reading it, so that a view's earlier history plays no part.
---@param op moth.Op
---@return boolean
function views.replaces(op) return (op.name == "copy_" or op.name == "fill_") and not op:has_derivative() end

return views
