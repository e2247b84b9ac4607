--- A format's `read` finds the tensors in a file. A **reader** decides which of them are wanted, and what becomes of
--- those: tensors for `load`, or only their descriptions.
local file_errors = require("moth.io.file_errors")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

local readers = {}

--- A name is nil if the file holds one tensor and nothing else.
---@class moth.files.Reader
---@field has_filter boolean?
---@field is_within boolean? the file is within another
---@field is_wanted fun(name: string?): any
---@field deliver fun(name: string?, array: moth.files.Array, make: function, ...: any): any `make(...)` reads it
---@field stand_in (fun(what: string): any)? for an object that Moth cannot represent, which is otherwise an error
---@field view fun(base: any, array: moth.files.View): any of a 1-d tensor that was delivered

---@class moth.files.View: moth.files.Array
---@field strides integer[]
---@field first integer its offset in its base, in elements

--- Needs a scope around it, which frees the tensors read before a failure, and the bases of views. Its own scopes free
--- the CPU copy of a tensor that has moved.
---@param options moth.files.ReadOptions
---@return moth.files.Reader
function readers.loading(options)
  local device, filter = options.device, options.filter
  local function read(make, ...)
    local t = make(...)
    return device and device ~= t:device() and t:to(device) or t
  end
  return {
    has_filter = filter ~= nil,
    is_wanted = function(name)
      if filter and not name then raise("it holds one tensor, with no name for the filter") end
      return not filter or file_errors.about_tensor(name, filter, name)
    end,
    deliver = function(name, _, ...) return file_errors.about_tensor(name, moth.scope, read, ...) end,
    view = function(base, array) return base:as_strided(array.shape, array.strides, array.first) end,
  }
end

local Description = {}

local function describe(_, array) return setmetatable({ dtype = array.type.name, shape = array.shape }, Description) end

--- Reads no elements. Each tensor's place is taken by its `dtype`, as the file has it, and its `shape`.
---@return moth.files.Reader
function readers.describing()
  return { is_wanted = function() return true end, deliver = describe, view = describe }
end

---@param value any
---@return boolean
function readers.is_description(value) return getmetatable(value) == Description end

--- The reader of a file within a file, whose names continue `prefix`.
---@param reader moth.files.Reader
---@param prefix string
---@return moth.files.Reader
function readers.within(reader, prefix)
  local function full(name) return name and prefix .. "." .. name or prefix end
  return {
    has_filter = reader.has_filter,
    is_within = true,
    stand_in = reader.stand_in,
    is_wanted = function(name) return reader.is_wanted(full(name)) end,
    deliver = function(name, ...) return reader.deliver(full(name), ...) end,
    view = reader.view,
  }
end

return readers
