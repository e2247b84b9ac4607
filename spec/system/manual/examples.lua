--- Runs the fenced blocks of a page as its reader would, in a scratch folder that looks like a checkout.
---
---   lua      Together they are one script, in which `moth` is the module. `print(x) --> text` must print that text.
---   sh       Together they are one session, which comes after that script. See stand_ins.sh.
---   c        It stands word for word in a source file.
---   cmake    Likewise.
---   text     The page's examples print it. A place, such as "train.lua:12", stands for any place.
---   prompt   The launcher gives these answers to the lines that start with "> ".
---   python   PyTorch has run it; see record.py.
---
--- A block of Lua or C whose first line is a comment with a file's name is that file, and the session must use it.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local pages = require("spec.system.manual.pages")

local quote = helpers.quote

local CHECKOUT = helpers.shell("pwd"):match("[^\n]+")
local BUILD = helpers.shell("realpath " .. quote(helpers.build)):match("[^\n]+")

local examples = { recording = CHECKOUT .. "/spec/system/manual/net.safetensors" }

local function fail(page, line, format, ...) error(("%s:%d: " .. format):format(page.path, line, ...), 0) end

local function placeless(text) return (text:gsub("[%w_./-]+%.%a+:%d+", "PLACE"):gsub("\t", " ")) end

local function run(folder, command)
  local output, status = helpers.shell(("(cd %s && %s) </dev/null"):format(quote(folder), command))
  if status ~= 0 then error(output, 0) end
  return output
end

--- Gives the script, whose lines keep their numbers in the page, and what each line with a --> claims to print.
local function script_of(page)
  local lines, claims = {}, {}
  for _, block in ipairs(pages.blocks(page, "lua")) do
    for number = #lines + 1, block.line do
      lines[number] = ""
    end
    for line in (block.file and "" or block.text):gmatch("([^\n]*)\n") do
      local number = #lines + 1
      if line:find("%-%->") then
        claims[number] = line:match("^%s*print%b() +%-%-> (.*)") or fail(page, number, "--> must follow a print")
        line = line:gsub("print%(", ("print('-->%d', "):format(number), 1)
      end
      lines[number] = line
    end
  end
  return 'local moth = require("moth") ' .. table.concat(lines, "\n"), claims
end

--- Runs a page's Lua, and then the code `after`, which sees its locals. Gives what they printed.
function examples.run_lua(page, folder, after)
  for _, block in ipairs(page.blocks) do
    if block.file then
      run(folder, ('mkdir -p "$(dirname %s)"'):format(block.file))
      files.write(folder .. block.file, block.text)
    end
  end
  local script, claims = script_of(page)
  run(folder, "mkdir -p docs")
  files.write(folder .. page.path, script .. "\n" .. (after or ""))
  local output = run(folder, quote(BUILD .. "/moth") .. " " .. page.path)
  for number, claim in pairs(claims) do
    local printed = output:match("%-%->" .. number .. "\t([^\n]*)") or fail(page, number, "this line never ran")
    if placeless(printed) ~= placeless(claim) then fail(page, number, "it prints %s", printed) end
  end
  return output
end

local function session_of(page)
  local texts = {}
  for i, block in ipairs(pages.blocks(page, "sh")) do
    texts[i] = block.text
  end
  return table.concat(texts)
end

local function run_session(page, folder, data)
  local session = session_of(page)
  if session == "" then return "" end
  files.write(folder .. "session.sh", '. "$MOTH/spec/system/manual/stand_ins.sh"\n' .. session)
  local settings = ("MOTH=%s MOTH_BUILD=%s DATA=%s"):format(quote(CHECKOUT), quote(BUILD), quote(data))
  return run(folder, settings .. " sh -eu session.sh")
end

--- For each kind, what is wrong with a block once the page has run and printed `output`.
local FAULTS = { lua = function() end, sh = function() end, mermaid = function() end }

local function quoting(pattern)
  local sources
  return function(block)
    sources = sources or helpers.shell(("find src backends tests examples -name '%s' -exec cat {} +"):format(pattern))
    return not sources:find(block.text, 1, true) and "it is in no source file, and names no file of its own"
  end
end

FAULTS.c, FAULTS.cmake = quoting("*.[ch]"), quoting("CMakeLists.txt")

function FAULTS.diff(block)
  local path = block.text:match("^%-%-%- (%S+)\n")
  for line in block.text:gmatch("\n ([^\n]+)") do
    if not files.read(path):find(line, 1, true) then return ("%s has no line '%s'"):format(path, line) end
  end
end

function FAULTS.text(block, output)
  return not placeless(output):find(placeless(block.text), 1, true) and "the page prints only:\n" .. output
end

function FAULTS.prompt(block)
  local typed = {}
  local answers = ("\n" .. block.text):gsub("\n> ([^\n]*)", function(line)
    typed[#typed + 1] = quote(line)
    return ""
  end)
  local output = helpers.launch({}, ("printf '%%s\\n' %s |"):format(table.concat(typed, " ")))
  return output:gsub("^[^\n]*", ""):gsub("> ", "") ~= answers .. "\n" and "the prompt answers:\n" .. output
end

function FAULTS.python(block)
  local _, metadata = moth.load(examples.recording, { metadata = true })
  return block.text ~= metadata.python and "PyTorch has not run it; see spec/system/manual/record.py"
end

--- By its name, or as a part of a game.
local function is_used(page, path)
  return session_of(page):find(path, 1, true)
    or session_of(page):find("love " .. (path:match("^(.*)/") or path), 1, true)
end

--- Runs all of a page, and raises at the first block that is wrong. `data` is a folder with a few images.
function examples.check(page, folder, data)
  for _, block in ipairs(page.blocks) do
    if not FAULTS[block.kind] then fail(page, block.line, "nothing runs a block of the kind '%s'", block.kind) end
    if block.file and not is_used(page, block.file) then fail(page, block.line, "nothing uses %s", block.file) end
  end
  local output = examples.run_lua(page, folder) .. run_session(page, folder, data)
  for _, block in ipairs(page.blocks) do
    local fault = not block.file and FAULTS[block.kind](block, output)
    if fault then fail(page, block.line, "%s", fault) end
  end
end

return examples
