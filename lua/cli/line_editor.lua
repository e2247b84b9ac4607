--- Line editing, history and completion for the prompt, by libedit's version of the interface of Readline.
local entries = require("moth.internal.entries")
local ffi = require("ffi")
local moth = require("moth")

jit.off(true, true)

ffi.cdef([[
  int moth_is_terminal(int descriptor) __asm__("isatty");
  char *moth_strdup(const char *text) __asm__("strdup");
  void moth_c_free(void *memory) __asm__("free");
  char *moth_readline(const char *prompt) __asm__("readline");
  int moth_add_history(const char *line) __asm__("add_history");
  int moth_read_history(const char *path) __asm__("read_history");
  int moth_write_history(const char *path) __asm__("write_history");
  void moth_stifle_history(int most) __asm__("stifle_history");
  extern char *(*moth_completer)(const char *word, int turn) __asm__("rl_completion_entry_function");
  extern const char *moth_word_breaks __asm__("rl_basic_word_break_characters");
  extern int moth_after_completion __asm__("rl_completion_append_character");
]])

local WORD_BREAKS, MOST_LINES = " \t\n\"'+-*/%^#=~<>(){}[];,", 1000

--- The names that a value may have: its own, those of its classes, and those that load on first use.
---@return string[]
local function names_in(value)
  local names = (value == moth or moth.is_tensor(value)) and moth.list_ops() or {}
  local owners = { value, value == moth and getmetatable(moth).loaded_on_use or nil }
  if moth.is_tensor(value) then owners[2] = require("moth.internal.tensor").methods end
  for i, owner in ipairs(owners) do
    for name in entries(type(owner) == "table" and owner or {}) do
      names[#names + 1] = type(name) == "string" and name:find("^%a[%w_]*$") and name or nil
    end
    local parent = (debug.getmetatable(owner) or {}).__index
    owners[#owners + 1] = i < 20 and type(parent) == "table" and parent or nil
  end
  return names
end

--- What a word such as "moth.nn.Li" or "x:soft" may become. It reads fields, and calls no function.
---@param word string
---@return string[]
local function completions_of(word)
  local path, start = word:match("^(.-)([%w_]*)$")
  local value, found, is_found = _G, {}, {}
  for name in path:gmatch("[^.:]+") do
    value = value[name]
  end
  for _, name in ipairs(names_in(value)) do
    if name:sub(1, #start) == start and not is_found[name] and not name:find("[.:]") then
      local is_absent = moth.is_tensor(value) and value[name] == nil
      found[#found + 1], is_found[name] = not is_absent and path .. name or nil, true
    end
  end
  return found
end

--- Gives a function that shows a mark and reads a line, or nil without a terminal or without libedit.
---@return (fun(mark: string): string?)?
return function()
  local has_library, edit = pcall(ffi.load, ffi.os == "OSX" and "edit" or "libedit.so.2")
  if not has_library or ffi.C.moth_is_terminal(0) == 0 or ffi.C.moth_is_terminal(1) == 0 then return nil end
  local history, choices = os.getenv("HOME") and os.getenv("HOME") .. "/.moth_history", {}
  os.setlocale("", "ctype") -- for text beyond ASCII
  ---@cast edit any
  edit.moth_word_breaks = WORD_BREAKS
  edit.moth_completer = function(word, turn)
    if turn == 0 then
      local ok, found = pcall(completions_of, ffi.string(word))
      choices, edit.moth_after_completion = ok and found or {}, 0
    end
    return choices[turn + 1] and ffi.C.moth_strdup(choices[turn + 1])
  end
  if history then edit.moth_read_history(history) end
  edit.moth_stifle_history(MOST_LINES)
  return function(mark)
    local typed = edit.moth_readline(mark)
    if typed == nil then return nil end
    local line = ffi.string(typed)
    ffi.C.moth_c_free(typed)
    if line:find("%S") then edit.moth_add_history(line) end
    if history then edit.moth_write_history(history) end
    return line
  end
end
