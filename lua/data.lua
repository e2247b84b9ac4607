--- Batches of examples, with a progress bar.
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local is_list = require("moth.internal.is_list")
local moth = require("moth")
local tree = require("moth.internal.tree")

ffi.cdef(('int moth_isatty(int descriptor) __asm__("%sisatty");'):format(ffi.os == "Windows" and "_" or ""))

local STDERR, BAR_WIDTH, SECONDS_BETWEEN_DRAWINGS = 2, 30, 0.1

---@class moth.data
local data = {}

--- A function that shows how many of `total` batches are done, on one line of the terminal.
---@param label string
---@param total integer
---@return fun(done: integer)
local function progress_bar(label, total)
  local start, drawn_at = moth.clock(), -math.huge
  return function(done)
    local now = moth.clock()
    if done < total and now < drawn_at + SECONDS_BETWEEN_DRAWINGS then return end
    local filled, seconds = math.floor(BAR_WIDTH * done / total), now - start
    local bar = ("#"):rep(filled) .. ("-"):rep(BAR_WIDTH - filled)
    local left = done > 0 and done < total and (", %.0f s left"):format(seconds * (total - done) / done) or ""
    io.stderr:write(("\r%s[%s] %d/%d, %.1f s%s \27[K"):format(label, bar, done, total, seconds, left))
    if done == total then io.stderr:write("\n") end
    drawn_at = now
  end
end

---@class moth.data.Options
---@field shuffle boolean? true by default
---@field drop_last boolean? leaves out a last batch that would be smaller
---@field dim integer? along which the examples lie; 1 by default
---@field generator any? for the order
---@field progress boolean|string|nil shows a bar, with this label, if the standard error is a terminal

local OPTIONS = { shuffle = "boolean", drop_last = "boolean", dim = "number", generator = "any", progress = "any" }

--- Iterates over the examples once: `for x, y in moth.data.batches({ images, labels }, 64) do`. A list of tensors gives
--- a value for each, and a tensor or a table with names gives one value like it.
---@param examples moth.Tensor|table
---@param batch_size integer
---@param options moth.data.Options?
---@return fun(): ...
function data.batches(examples, batch_size, options)
  options, batch_size = errors.options("batches", options, OPTIONS), errors.as_number(batch_size)
  local dim, label = options.dim or 1, options.progress
  local tensors = tree.flatten("batches", examples, function() return true end)
  for i = 1, math.max(#tensors, 1) do
    errors.check(moth.is_tensor(tensors[i]), "batches", "the examples", "a tensor, or a table of them", tensors[i])
  end
  errors.check(errors.is_whole(batch_size, 1), "batches", "the batch size", "a positive integer", batch_size)
  errors.check(not label or label == true or type(label) == "string", "batches", "progress", "true or a label", label)
  local count = tensors[1]:size(dim)
  for _, t in ipairs(tensors) do
    if t:size(dim) ~= count then
      errors.raise("batches: the tensors must have as many examples each, got %d and %d", count, t:size(dim))
    end
  end

  local order = options.shuffle == false and moth.range(1, count)
    or moth.randperm(count, { generator = options.generator })
  local total, taken = (options.drop_last and math.floor or math.ceil)(count / batch_size), 0
  local is_shown = label and total > 0 and ffi.C.moth_isatty(STDERR) == 1
  local show = is_shown and progress_bar(label == true and "" or label .. " ", total)
  local is_spread = is_list(examples)
  order:keep() -- the loop may go on in another scope

  return function()
    if show and taken <= total then show(taken) end
    taken = taken + 1
    if taken == total + 1 then order:free() end
    if taken > total then return nil end
    local chosen = order:slice(1, (taken - 1) * batch_size + 1, taken * batch_size)
    local batch = moth.map(examples, function(t) return t:index_select(dim, chosen:to(t:device())) end)
    if is_spread then return unpack(batch) end
    return batch
  end
end

return data
