--- The command line of `moth`.
local entries = require("moth.internal.entries")
local native = require("moth.internal.native")
local handler_tables = require("moth.internal.handler_tables")
local moth = require("moth")

local USAGE = [=[
usage: moth [--mode NAME|FILE]... [-e CODE]... [-i] [script.lua [args]]
       moth convert IN OUT [--only KEY] [--size NAME=N]...
       moth inspect FILE

  --mode NAME|FILE  run under a built-in mode, or the one that FILE returns; a later
                    mode is inside an earlier one. Options follow a colon:
                    --mode profile:by_line,trace=run.json
  -e CODE           run CODE, before the script if there is one
  -i                open the prompt afterwards; it also opens if there is nothing to run
  --version         print the versions, the SIMD level and the BLAS in use
  --help            print this

The built-in modes are %s.
]=]

--- The modules in moth.modes that cannot cover a whole script, and what to do instead.
local NOT_FOR_SCRIPTS = {
  budget = "it yields the coroutine that enters it; use moth.with there",
  trace = "it records one function; use moth.trace",
}

--- Ends the run with a message and no traceback.
---@param format string
---@return any
local function refuse(format, ...) error({ refusal = format:format(...) }, 0) end

---@return string
local function builtin_modes()
  if native.left_out_modules then return "left out of this build" end
  local names = {}
  for module in entries(package.preload) do
    local name = module:match("^moth%.modes%.(.*)")
    if not NOT_FOR_SCRIPTS[name] then names[#names + 1] = name end
  end
  table.sort(names)
  return table.concat(names, ", ")
end

local function print_version()
  print(("moth %s, on %s"):format(moth.version, jit.version))
  for _, backend in ipairs(handler_tables.backends) do
    local description = native.describe_backend(backend.name)
    if description then print(("%s: %s"):format(backend.name, description)) end
  end
end

--- Reads "a,b=2,c=text" as { a = true, b = 2, c = "text" }.
---@param text string
---@return table
local function parse_options(text)
  local options = {}
  for item in text:gmatch("[^,]+") do
    local name, value = item:match("^([^=]*)=(.*)$")
    options[name or item] = not name or value == "true" or (value ~= "false" and (tonumber(value) or value))
  end
  return options
end

local function exists(path)
  local file = io.open(path)
  return file ~= nil and file:close() == true
end

---@param given string
---@return moth.Mode
local function load_mode(given)
  local name, options = given:match("^(.-):([%a_].*)$")
  if not name or exists(given) then
    name, options = given, nil
  end
  local made
  if NOT_FOR_SCRIPTS[name] then
    refuse("--mode %s is not possible, as %s", name, NOT_FOR_SCRIPTS[name])
  elseif package.preload["moth.modes." .. name] then
    made = require("moth.modes." .. name)
  elseif exists(name) then
    local chunk, err = loadfile(name)
    made = (chunk or refuse("%s", err))()
  else
    refuse("'%s' is neither a file nor a built-in mode (%s)", name, builtin_modes())
  end
  if type(made) == "function" then
    made = made(options and parse_options(options))
  elseif options then
    refuse("%s returns no function, so it takes no options", name)
  end
  return handler_tables.of(made) and made or refuse("%s must return a mode, or a function that makes one", name)
end

---@class moth.Command
---@field modes string[]
---@field code string[]
---@field script integer? the position of its name
---@field prompt boolean?
---@field query "--help"|"--version"?

---@param words string[]
---@return moth.Command
local function parse(words)
  local command, i = { modes = {}, code = {} }, 1
  while words[i] and words[i]:find("^%-.") and words[i] ~= "--" do
    local word = words[i] == "-h" and "--help" or words[i]
    local list = word == "--mode" and command.modes or word == "-e" and command.code
    if list then
      i = i + 1
      list[#list + 1] = words[i] or refuse("%s needs a value; see moth --help", word)
    elseif word:find("^%-%-mode=") then
      table.insert(command.modes, word:sub(#"--mode=" + 1))
    elseif word == "-i" then
      command.prompt = true
    elseif word == "--help" or word == "--version" then
      command.query = word
    else
      refuse("there is no option %s; see moth --help", word)
    end
    i = i + 1
  end
  i = words[i] == "--" and i + 1 or i
  command.script = words[i] and i
  command.prompt = command.prompt or not (command.script or command.code[1])
  return command
end

--- The modes that are on, the innermost last.
---@type moth.Mode[]
local active = {}

--- Includes the modes, or stops doing so. Goes through the metatable, as a mode may have its own field `include`.
---@param modes moth.Mode[]
---@param on boolean
local function switch(modes, on)
  for _, mode in ipairs(modes) do
    getmetatable(mode).__index.include(mode, on)
  end
end

--- Switches the modes off and has each report, once.
local function finish()
  local modes = active
  active = {}
  switch(modes, false)
  for _, mode in ipairs(modes) do
    if mode.report then mode:report() end
  end
end

--- Compiles the code and the script, so that a syntax error comes before any work.
---@param command moth.Command
---@param words string[]
---@return function[]
local function compile(command, words)
  local chunks = {}
  local function add(chunk, err) chunks[#chunks + 1] = chunk or refuse("%s", err) end
  for _, code in ipairs(command.code) do
    add(loadstring(code, "=(command line)"))
  end
  local path = command.script and words[command.script]
  if path then
    add(loadfile(path ~= "-" and path or nil))
    package.path = (path:match(jit.os == "Windows" and "^.*[/\\]" or "^.*/") or "./") .. "?.lua;" .. package.path
  end
  return chunks
end

---@param words string[]
local function run(words)
  if words[1] == "convert" then return require("moth.cli.convert")({ unpack(words, 2) }) end
  if words[1] == "inspect" then return require("moth.cli.inspect")({ unpack(words, 2) }) end
  local command = parse(words)
  if command.query == "--version" then return print_version() end
  if command.query then return io.write(USAGE:format(builtin_modes())) end
  local arg = {}
  for i = 0, #words do
    arg[i - (command.script or #words + 1)] = words[i]
  end
  rawset(_G, "arg", arg)
  moth.configure({ cc = os.getenv("MOTH_CC") or "cc" })
  local chunks, modes = compile(command, words), {}
  for i, name in ipairs(command.modes) do
    modes[i] = load_mode(name)
  end
  switch(modes, true)
  active = modes
  for _, chunk in ipairs(chunks) do
    chunk(unpack(arg))
  end
  if command.prompt then require("moth.cli.prompt")() end
end

--- The message for an error, with a traceback of the script's own frames.
---@return string?
local function explain(err)
  if err == nil then return nil end
  if type(err) == "table" and err.refusal then return err.refusal end
  local message, inner = tostring(err):match("^(.-)\nstack traceback, inner frames:(.*)")
  local lines = { message or tostring(err) }
  for line in ((inner or "") .. debug.traceback("", 2)):gmatch("\n\t([^\n]*)") do
    if not line:find("^moth/") and not line:find("^%[") then lines[#lines + 1] = "  from " .. line end
  end
  return table.concat(lines, "\n")
end

---@param fn function
---@return boolean
local function attempt(fn, ...)
  local ok, err = xpcall(fn, explain, ...)
  if not ok and err then
    io.stdout:flush()
    io.stderr:write("moth: " .. err .. "\n") -- in one piece, as other ranks may be writing too
  end
  return ok
end

--- Runs a command line, and returns the exit status.
---@param words string[] from 0
---@param cancel_interrupt function drops a Ctrl-C that has not been raised yet, so that it cannot stop a report
---@return integer
return function(words, cancel_interrupt)
  moth.prepare_luajit()
  local exit = os.exit
  rawset(os, "exit", function(...)
    cancel_interrupt()
    if attempt(finish) then exit(...) end
    exit(1)
  end)
  local ran = attempt(run, words)
  cancel_interrupt()
  return attempt(finish) and ran and 0 or 1
end
