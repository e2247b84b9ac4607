--- The op reference and the editor annotations, from the op table. An op's family and dtypes are those that the test
--- matrix holds it to.
local cases = require("spec.matrix.cases")
local moth = require("moth")
local ops = require("moth.internal.ops")
local reference = require("spec.support.reference")

local TITLES = {
  make = "Making tensors",
  random = "Random numbers",
  pointwise = "Pointwise",
  reduce = "Reductions and order",
  view = "Views",
  copy = "Copies",
  index = "Indexing",
  linalg = "Linear algebra",
  fourier = "Fourier transforms",
  networks = "Networks",
  losses = "Losses",
  recurrence = "Recurrence",
  backward = "Backward ops",
  sparse = "Sparse tensors",
}

local overloads = ops.matching

local SUMMARIES = {}
for line in io.lines("tools/reference/summaries.txt") do
  local name, text = line:match("^([%w_]+)\t(.+)")
  SUMMARIES[name or "#"] = text
end

---@param name string
---@return string
local function summary_of(name)
  local functional = name:find("_$") and SUMMARIES[name:sub(1, -2)]
  local text = SUMMARIES[name] or functional and ("`%s`, in place"):format(name:sub(1, -2))
  return (assert(text, "tools/reference/summaries.txt lacks " .. name))
end

-- The reference

local INTRODUCTION = [[
# Ops

<!-- Written by tools/reference.lua. Run `make reference` rather than edit it. -->

Each op is a function, `moth.add(a, b)`, and a method if its first argument is a tensor, `a:add(b)`. It does what
PyTorch's op of that name does, but for the [differences](pytorch.md#differences). [Tensors](tensors.md#calling-an-op)
says how to pass arguments, and [Libraries](libraries.md#schemas) how to read a schema.

| Column | Meaning |
|---|---|
| Dtypes | Those that it takes, or that a factory makes. `numbers` is all but `bool` |
| In place | The form that writes its result into the first argument |
| Kind | A **primitive** has a kernel, a **composite** is made of other ops, and a **fused** op is both |
| Gradient | Whether autograd differentiates it |

A primitive that is marked **host** has no CUDA kernel, so on a GPU it
[runs through the host](cuda.md#ops-without-a-kernel).
]]

local ENDING = [[
## In an editor

`annotations/ops.lua` gives [lua-language-server](https://luals.github.io) the arguments and results of each op, so that
it completes a call and flags a wrong one. The server finds the rest of the module only in a folder named `moth`, so
link both into your workspace:

```sh
mkdir types
ln -s "$MOTH/lua" types/moth
ln -s "$MOTH/annotations" types/ops
```
]]

local NAMED_DTYPES = {
  [table.concat(reference.DTYPES, " ")] = "all",
  [table.concat(reference.NUMERIC, " ")] = "numbers",
  [table.concat(reference.FLOATS, " ")] = "floats",
}

local function dtypes_of(name)
  local text = table.concat(cases.groups[name] and cases.dtypes(name) or reference.DTYPES, " ")
  return NAMED_DTYPES[text] or text
end

local function tags_of(op)
  local names = {}
  for tag in pairs(op.tags) do
    names[#names + 1] = tag ~= "composite" and tag or nil
  end
  table.sort(names)
  return table.concat(names, " ")
end

local SOURCES = assert(io.popen("cat backends/cuda/*/*.cu src/ops/*.c")):read("*a")

--- Whether only the CPU has a kernel for a primitive. The sources tell, since CUDA may not be built here.
local function needs_host(op)
  if op.tags.pointwise or not op:dump():find("\n  cpu +kernel +backends/") then return false end
  for _, row in ipairs({ 'KERNEL("%s",', '{"%s",', 'PORTABLE_OP("%s(' }) do
    if SOURCES:find(row:format(op.name), 1, true) then return false end
  end
  return true
end

local function kind_of(op)
  if not op.tags.composite then return needs_host(op) and "primitive, host" or "primitive" end
  local registered = op:dump():match(op.schema:gsub("%p", "%%%0") .. "(.-)\n  %(any%)")
  return registered:find("\n  cpu ") and "fused" or "composite"
end

--- Whether `backward` passes through the op, on any of its samples. The sparse ops have none.
local function is_differentiable(name)
  if not cases.groups[name] then return moth.op(name):rule("vjp") ~= nil end
  for _, case in ipairs(cases.of(name, 1, 1)) do
    local tensors = moth.map(
      case:tensors(),
      function(t) return t:is_floating_point() and t:requires_grad_():clone() or t end
    )
    if pcall(function() case:run(tensors)[1]:sum():backward() end) then return true end
  end
  return false
end

local function row(name, in_place)
  local schemas, list = {}, overloads(name)
  for i, op in ipairs(list) do
    schemas[i] = "`" .. op.schema:gsub("|", "\\|") .. "`"
  end
  local cells = {
    table.concat(schemas, "<br>"),
    summary_of(name),
    dtypes_of(name),
    in_place and "`" .. in_place .. "`" or "",
    tags_of(list[1]),
    kind_of(list[1]),
    is_differentiable(name) and "yes" or "no",
  }
  return "| " .. table.concat(cells, " | ") .. " |"
end

local function page()
  local rows, in_place, lines = {}, {}, { INTRODUCTION }
  for _, name in ipairs(cases.all_ops()) do
    local functional = moth.op(name).functional
    if functional then in_place[ops.by_id[functional].name] = name end
  end
  for _, name in ipairs(cases.all_ops()) do
    if in_place[name:sub(1, -2)] ~= name then
      local family = cases.groups[name] and cases.groups[name][1].family or "sparse"
      rows[family] = (rows[family] or "") .. row(name, in_place[name]) .. "\n"
    end
  end
  local families = { unpack(cases.FAMILIES) }
  families[#families + 1] = "sparse"
  for _, family in ipairs(families) do
    local heading = "## %s\n\n| Schema | Gives or does | Dtypes | In place | Tags | Kind | Gradient |\n"
      .. ("|---"):rep(7)
      .. "|\n"
    lines[#lines + 1] = heading:format(TITLES[family]) .. rows[family]
  end
  return table.concat(lines, "\n") .. "\n" .. ENDING
end

-- The annotations

local HEADER = [[
---@meta _
-- The ops, for lua-language-server. Written by tools/reference.lua: run `make reference` rather than edit it.

---@alias moth.Scalar number|boolean
---@alias moth.Dim integer|string
---@alias moth.Dtype "%s"
]]

local TYPES = {
  Tensor = "moth.Tensor",
  Scalar = "moth.Scalar",
  ["Tensor|Scalar"] = "moth.Tensor|moth.Scalar",
  int = "integer",
  float = "number",
  bool = "boolean",
  str = "string",
  dim = "moth.Dim",
  dtype = "moth.Dtype",
  device = "string",
  Generator = "moth.Generator",
  Any = "any",
}

--- A number serves as a list of one. Whether `item` gives a number or a boolean, only the caller knows.
local function type_of(parameter, is_result)
  local base = is_result and parameter.kind == "Scalar" and "Any" or parameter.kind
  local element = assert(TYPES[base], "tools/reference.lua lacks the type " .. base)
  if not parameter.list then return element end
  if base ~= "Tensor" then return element .. "[]" .. (is_result and "" or "|" .. element) end
  return parameter.optional_items and "(moth.Tensor|false)[]" or "moth.Tensor[]"
end

local function is_required(parameter) return parameter.default == nil and not parameter.optional end

--- The name of the type of an overload's table of named arguments, and its definition. It is a class, since the
--- server would otherwise hold such a table to the fields of a tensor, where either may stand.
local function named_arguments(op)
  local name, fields = "moth.args." .. op.name .. (op.overload ~= "" and "." .. op.overload or ""), {}
  for i, parameter in ipairs(op.args) do
    fields[i] = ("%s?: %s"):format(parameter.name, type_of(parameter))
  end
  return name, ("---@class %s: { %s }"):format(name, table.concat(fields, ", "))
end

--- The ways to call an overload: with any number of arguments before a table of the others, and with no table.
local function signatures(op, named)
  local results, parameters, list, needs_table = {}, {}, {}, false
  for i, result in ipairs(op.returns) do
    results[i] = type_of(result, true)
  end
  local function add(last)
    local all = table.concat(parameters, ", ") .. (last and (parameters[1] and ", " or "") .. last or "")
    table.insert(list, 1, ("fun(%s): %s"):format(all, table.concat(results, ", ")))
  end
  for i, parameter in ipairs(op.args) do
    if parameter.keyword_only then
      needs_table = needs_table or is_required(parameter)
    else
      if i > 1 then add("named: " .. named) end
      parameters[i] = ("%s%s: %s"):format(parameter.name, is_required(parameter) and "" or "?", type_of(parameter))
    end
  end
  add(op.args[#parameters + 1] and (needs_table and "named: " or "named?: ") .. named)
  return list
end

local function annotations()
  local tables, methods, functions = {}, { "---@class moth.Methods" }, { "---@class moth: moth.Methods" }
  for _, name in ipairs(cases.all_ops()) do
    for _, op in ipairs(overloads(name)) do
      local named, definition = named_arguments(op)
      local class = moth.op(name).is_method and methods or functions
      tables[#tables + 1] = op.args[2] and definition or nil
      class[#class + 1] = ("--- %s.\n---\n--- `%s`"):format(summary_of(name), op.schema)
      for _, signature in ipairs(signatures(op, named)) do
        class[#class + 1] = ("---@field %s %s"):format(name, signature)
      end
    end
  end
  local parts = { HEADER:format(table.concat(reference.DTYPES, '"|"')) }
  for _, lines in ipairs({ tables, methods, { "---@class moth.Tensor: moth.Methods" }, functions }) do
    parts[#parts + 1] = table.concat(lines, "\n") .. "\n"
  end
  return table.concat(parts, "\n")
end

return { page = page, annotations = annotations }
