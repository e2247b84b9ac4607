--- What a module holds: its children, parameters and buffers, in the order of their assignment.
--
-- Lua reports an assignment only to a key that a table lacks. So a module's own table holds just its numbered
-- children, and each module has a metatable of its own, whose `__index` holds the named fields.
local call = require("moth.nn.running").call
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local moth = require("moth")

---@alias moth.nn.Role "parameter"|"buffer"|"transient" a transient is a buffer that is not saved

---@class moth.nn.Record: metatable
---@field fields table<string, any>
---@field __index table|function the fields, except during a `functional_call`
---@field overrides moth.nn.Override[]?
---@field class table
---@field parents table<moth.nn.Module, true> weak: the modules in which it has been seen as a child
---@field forward_hooks moth.Hooks?
---@field forward_pre_hooks moth.Hooks?
---@field keys (string|integer)[]? that last led to it from its caller; see running.lua
---@field names string[] of the fields that have held a module, a parameter or a buffer
---@field roles table<string, moth.nn.Role|"child">

local WEAK = { __mode = "k" }

local tree = {
  ALL = { parameter = true, buffer = true, transient = true },
  --- The tensors that nn.Parameter and nn.Buffer made.
  ---@type table<moth.Tensor, moth.nn.Role>
  marks = setmetatable({}, WEAK),
}

---@type fun(module: moth.nn.Module): moth.nn.Record
local record_of = getmetatable

--- Gives a field its role. The role stays when a plain tensor, or nil, is put there.
---@param module moth.nn.Module
---@param name string
---@param role moth.nn.Role|"child"
function tree.declare(module, name, role)
  local record = record_of(module)
  errors.check(name:find("^[^.]+$"), module._name, "the name of a " .. role, "a word without dots", name)
  if type(record.class[name]) == "function" then
    errors.raise("%s: '%s' is the name of a method", module._name, name)
  end
  if not record.roles[name] then table.insert(record.names, name) end
  record.roles[name] = role
end

---@param module moth.nn.Module
local function assign(module, key, value)
  if tree.is_module(value) then record_of(value).parents[module] = true end
  if type(key) ~= "string" then
    errors.check(key == #module + 1, module._name, "the index of a new child", tostring(#module + 1), key)
    errors.check(value == nil or tree.is_module(value), module._name, "child " .. key, "a module", value)
    rawset(module, key, value)
    return
  end
  local role = tree.is_module(value) and "child" or tree.marks[value]
  if role then tree.declare(module, key, role) end
  record_of(module).fields[key] = moth.is_tensor(value) and value:keep() or value
end

---@param value any
---@return boolean
function tree.is_module(value)
  local record = getmetatable(value)
  return type(record) == "table" and record.__newindex == assign
end

---@param value any
---@return boolean
function tree.is_class(value) return errors.is_table(value) and rawget(value, "_name") ~= nil end

--- Raises if a module's method was called with a dot.
---@param self any
---@param method string
function tree.check_self(self, method)
  if tree.is_class(self) then errors.raise("%s: %s is a class; call it to make a module", method, self._name) end
  errors.check_self(tree.is_module(self) and self, method)
end

--- Whether `value` is a module of this class, or of one that extends it.
---@param value any
---@param class moth.nn.Module
---@return boolean
function tree.isinstance(value, class)
  errors.check(tree.is_class(class), "isinstance", "the second argument", "a class, such as nn.Linear", class)
  local own = tree.is_module(value) and record_of(value).class or nil
  while own and own ~= class do
    own = getmetatable(own).__index
  end
  return own == class
end

--- The fields that have held a child, a parameter or a buffer, in the order of their assignment.
---@param module moth.nn.Module
---@return string[]
function tree.names(module) return record_of(module).names end

--- Visits the children. A numbered one is named from 0, as in PyTorch's files.
---@param module moth.nn.Module
---@param visit fun(name: string, child: moth.nn.Module)
function tree.each_child(module, visit)
  for i, child in ipairs(module) do
    errors.check(tree.is_module(child), module._name, "child " .. i, "a module", child)
    record_of(child).parents[module] = true -- table.insert makes no assignment
    visit(tostring(i - 1), child)
  end
  for _, name in ipairs(tree.names(module)) do
    if tree.is_module(module[name]) then visit(name, module[name]) end
  end
end

---@class moth.nn.Member
---@field name string its path from the root
---@field value any
---@field owner moth.nn.Module? of a tensor: the module that has it, or its compound, as `field`
---@field field string?

--- Lists a module and all below it, each before its children. One that is shared comes once for each of its names.
---@param root moth.nn.Module
---@param caller string the method that asks
---@return moth.nn.Member[]
function tree.modules(root, caller)
  tree.check_self(root, caller)
  local found, open = {}, {}
  local function add(path, module)
    if open[module] then errors.raise("%s: '%s' is a module that contains itself", caller, path) end
    found[#found + 1], open[module] = { name = path, value = module }, true
    tree.each_child(module, function(name, child) add(path == "" and name or path .. "." .. name, child) end)
    open[module] = nil
  end
  add("", root)
  return found
end

--- Lists the tensors with the given roles. A module's own come before those of its children, as in PyTorch. A
--- compound (see internal/held.lua) is listed as its parts.
---@param root moth.nn.Module
---@param caller string
---@param roles table<moth.nn.Role, true>
---@param options { recurse: boolean? }?
---@return moth.nn.Member[]
function tree.tensors(root, caller, roles, options)
  local found, modules = {}, tree.modules(root, caller)
  if errors.options(caller, options, { recurse = "boolean" }).recurse == false then modules = { modules[1] } end
  for _, member in ipairs(modules) do
    local module, prefix = member.value, member.name == "" and "" or member.name .. "."
    local record = record_of(module)
    for _, name in ipairs(record.names) do
      if roles[record.roles[name]] and moth.is_tensor(module[name]) then
        if record.roles[name] == "parameter" then held.check(module[name], caller) end
        local parts, names = held.parts(module[name], prefix .. name)
        for i, part in ipairs(parts) do
          found[#found + 1] = { name = names[i], value = part, owner = module, field = name }
        end
      end
    end
  end
  return found
end

--- Removes duplicates: a shared member keeps only its first name.
---@param members moth.nn.Member[]
---@return moth.nn.Member[]
function tree.distinct(members)
  local found, seen = {}, {}
  for _, member in ipairs(members) do
    if not seen[member.value] then found[#found + 1] = member end
    seen[member.value] = true
  end
  return found
end

---@param module moth.nn.Module
---@return string
local function outline(module)
  local lines = {}
  tree.each_child(
    module,
    function(name, child) lines[#lines + 1] = ("(%s): %s"):format(name, (outline(child):gsub("\n", "\n  "))) end
  )
  local own = module:extra_repr()
  if not lines[1] then return ("%s(%s)"):format(module._name, own) end
  if own ~= "" then table.insert(lines, 1, own) end
  return ("%s(\n  %s\n)"):format(module._name, table.concat(lines, "\n  "))
end

---@param module moth.nn.Module
---@return string
local function describe(module)
  tree.modules(module, "tostring") -- refuses a cycle
  return outline(module)
end

---@return moth.nn.Module
---@return table fields so that moth.unscoped keeps what they reach
local function construct(class, ...)
  local fields = setmetatable({ training = true }, { __index = class })
  local record = { __index = fields, __newindex = assign, __call = call, __tostring = describe }
  record.fields, record.class, record.names, record.roles = fields, class, {}, {}
  record.parents = setmetatable({}, WEAK)
  local module = setmetatable({}, record)
  errors.check(errors.is_callable(module.init), class._name, "init", "a function", module.init)
  module:init(...)
  return module, fields
end

--- Makes a module of a class, outside every scope.
---@param class table
---@return moth.nn.Module
function tree.new(class, ...) return (moth.unscoped(construct, class, ...)) end

return tree
