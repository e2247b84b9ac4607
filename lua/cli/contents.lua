--- What `moth convert` and `moth inspect` share: the nested content of a file, as flat lists with dotted names.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local key_name = require("moth.io.pickle").key_name

local contents = {}

---@class moth.cli.Item
---@field name string? nil for the whole content
---@field value any

--- Sorts by name, with "layer.9" before "layer.10".
---@param items moth.cli.Item[]
---@return moth.cli.Item[]
function contents.sort(items)
  local order = {}
  for _, item in ipairs(items) do
    order[item] = (item.name or ""):gsub("%d+", function(digits) return ("%06d"):format(#digits) .. digits end)
  end
  table.sort(items, function(a, b) return order[a] < order[b] end)
  return items
end

--- The entries of a table, sorted.
---@param table table
---@param prefix string? for their names
---@return moth.cli.Item[]
function contents.items(table, prefix)
  local items = {}
  for key, value in entries(table) do
    items[#items + 1] = { name = (prefix and prefix .. "." or "") .. key_name(key), value = value }
  end
  return contents.sort(items)
end

--- Splits content into its tensors and the rest, in which a table with no tensor is one item.
---@param content any
---@param is_tensor fun(value: any): boolean
---@return moth.cli.Item[] tensors
---@return moth.cli.Item[] others
function contents.flatten(content, is_tensor)
  local function has_tensor(value)
    for _, item in entries(not is_tensor(value) and errors.is_table(value) and value or {}) do
      if has_tensor(item) then return true end
    end
    return is_tensor(value)
  end
  local tensors, others = {}, {}
  local function visit(item)
    if is_tensor(item.value) then return table.insert(tensors, item) end
    if not has_tensor(item.value) then return table.insert(others, item) end
    for _, inner in ipairs(contents.items(item.value, item.name)) do
      visit(inner)
    end
  end
  if errors.is_table(content) and not is_tensor(content) then
    for _, item in ipairs(contents.items(content)) do
      visit(item)
    end
  else
    visit({ value = content })
  end
  return tensors, others
end

return contents
