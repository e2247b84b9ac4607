--- Reads the pages at the top of the clone, and those of docs/.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

local NAME_COMMENTS = { lua = "^%-%- ([%w_/]+%.lua)\n", c = "^/%* ([%w_/]+%.c) %*/\n" }

local pages = {}

--- A page has its `prose`, and its fenced `blocks` as { kind, text, line, file }. `line` is that of the fence, and
--- `file` the name in a comment on the block's first line, if there is one.
function pages.parse(path, text)
  local blocks, prose, open, number = {}, {}, nil, 0
  for line in text:gmatch("([^\n]*)\n?") do
    number = number + 1
    local kind = line:match("^[%s>]*```(.*)") or line:match("^[%s>]*~~~(.*)")
    if kind and open then
      open.file = NAME_COMMENTS[open.kind] and open.text:match(NAME_COMMENTS[open.kind])
      blocks[#blocks + 1], open = open, nil
    elseif kind then
      open = { kind = kind, text = "", line = number }
    elseif open then
      open.text = open.text .. line .. "\n"
    else
      prose[#prose + 1] = line
    end
  end
  if open then error(("%s:%d: the block never ends"):format(path, open.line), 0) end
  return { path = path, blocks = blocks, prose = table.concat(prose, "\n") }
end

function pages.read(path) return pages.parse(path, files.read(path)) end

function pages.all()
  local list = {}
  for path in helpers.shell("ls *.md docs/*.md"):gmatch("[^\n]+") do
    list[#list + 1] = pages.read(path)
  end
  return list
end

--- A page's blocks of one kind.
function pages.blocks(page, kind)
  local list = {}
  for _, block in ipairs(page.blocks) do
    if block.kind == kind then list[#list + 1] = block end
  end
  return list
end

return pages
