--- Makes any string one line of valid UTF-8, for a report, JSON or Graphviz.
jit.off(true, true)

--- The characters of more than one byte, as in RFC 3629, less the controls below U+00A0. XML, which Graphviz writes,
--- has no U+FFFE and U+FFFF either.
local CHARACTERS = {
  "^\194[\160-\191]",
  "^[\195-\223][\128-\191]",
  "^\224[\160-\191][\128-\191]",
  "^[\225-\236\238][\128-\191][\128-\191]",
  "^\237[\128-\159][\128-\191]",
  "^\239[\128-\190][\128-\191]",
  "^\239\191[\128-\189]",
  "^\240[\144-\191][\128-\191][\128-\191]",
  "^[\241-\243][\128-\191][\128-\191][\128-\191]",
  "^\244[\128-\143][\128-\191][\128-\191]",
}

---@param byte string
---@return string
local function escape(byte) return ("\\%03d"):format(byte:byte()) end

---@param run string a byte, and the continuation bytes that follow it
---@return string
local function escape_run(run)
  for _, pattern in ipairs(CHARACTERS) do
    local character = run:match(pattern)
    if character then return character .. run:sub(#character + 1):gsub(".", escape) end
  end
  return (run:gsub(".", escape))
end

--- Control characters, and bytes that are not UTF-8, become Lua's escapes, such as `\010`.
---@param text string
---@return string
return function(text) return (text:gsub("[%c\128-\255][\128-\191]*", escape_run)) end
