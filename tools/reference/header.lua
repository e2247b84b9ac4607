--- The reference of the C interface, from moth.h: its comments become prose, and its declarations blocks of code.
local INTRODUCTION = [[
# The C interface

<!-- Written by tools/reference.lua from src/moth.h. Run `make reference` rather than edit it. -->

`moth.h` is Moth's one header, for C and C++. [Embedding](embedding.md) shows how a host uses it, and
[Native libraries](native.md) how a library does. Each paragraph here describes the declarations that follow it.
]]

--- Its indented lines are an example, which stays one.
---@param comment string
---@return string
local function prose_of(comment)
  local text = ("\n" .. comment:gsub("^/%* ", ""):gsub("%s*%*/$", "")):gsub("\n %* ?", "\n")
  return text
    :gsub("\n([^ \n][^\n]*)", function(line)
      line = line:gsub("%f[%w_`][Mm][Oo][Tt][Hh][_.][%w_]+", "`%0`"):gsub("%f[%w`]NULL%f[%W]", "`NULL`")
      return "\n" .. line:gsub("%*(_options)", "\\*%1"):gsub("moth_tensor` %*", "moth_tensor *`")
    end)
    :sub(2)
end

return function()
  local file = assert(io.open("src/moth.h"))
  local header = file:read("*a")
  file:close()
  local parts, contents = {}, {}
  local rest = header:match("\n(#define MOTH_VERSION.-)\n/%* MOTH_EXPORT marks")
    .. header:match("(\ntypedef enum moth_status.-\n)\n/%* %-%-%-%- The functions that take options")
  while rest:find("%S") do
    local comment, after = rest:match("^\n*(/%*.-%*/)\n(.*)")
    if not comment then
      local stop = rest:find("\n/%*", 2) or #rest
      parts[#parts + 1], after = ("```c\n%s\n```"):format(rest:sub(1, stop):match("^\n*(.-)\n*$")), rest:sub(stop + 1)
    elseif comment:find("^/%* %-%-%-%-") then
      local title = comment:match("%-%-%-%- (.*) %-%-%-%-")
      contents[#contents + 1] = ("[%s](#%s)"):format(title, title:lower():gsub(",", ""):gsub(" ", "-"))
      parts[#parts + 1] = "## " .. title
    else
      parts[#parts + 1] = prose_of(comment)
    end
    rest = after
  end
  local opening = prose_of("/* " .. header:match("\n %*\n %* (.-%*/)"))
  return ("%s\n%s\n\n%s\n\n%s\n"):format(
    INTRODUCTION,
    table.concat(contents, " · "),
    opening,
    table.concat(parts, "\n\n")
  )
end
