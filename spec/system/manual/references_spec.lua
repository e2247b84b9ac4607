--- What the manual's prose points at must exist.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local pages = require("spec.system.manual.pages")

local function exists(path) return select(2, helpers.shell("ls -d " .. path)) == 0 end

--- The anchors that GitHub makes of a page's headings.
local function anchors_of(path)
  local anchors = {}
  for heading in ("\n" .. pages.read(path).prose):gmatch("\n#+ ([^\n]+)") do
    anchors[heading:lower():gsub("[^%w_ -]", ""):gsub(" ", "-")] = true
  end
  return anchors
end

--- Asserts that `is_there` holds for each capture of `pattern`, in all pages.
local function all_there(pattern, is_there)
  local dead, count = {}, 0
  for _, page in ipairs(pages.all()) do
    for name in page.prose:gmatch(pattern) do
      count = count + 1
      if not is_there(name, page) then dead[#dead + 1] = page.path .. ": " .. name end
    end
  end
  assert(count > 0, "the pattern finds nothing")
  assert(not dead[1], "these do not exist:\n" .. table.concat(dead, "\n"))
end

describe("the manual", function()
  it("has no dead link or anchor", function()
    all_there("%]%(([^)]*)%)", function(link, page)
      if link:find("^https://") then return true end
      local file, anchor = link:match("^([^#]*)#?(.*)")
      local path = file == "" and page.path or page.path:gsub("[^/]*$", "") .. file
      return exists(helpers.quote(path)) and (anchor == "" or anchors_of(path)[anchor])
    end)
  end)

  it("has each of its pages in the README's table", function()
    local contents = files.read("README.md"):match("\n## Manual\n.*")
    for _, page in ipairs(pages.all()) do
      assert(page.path == "README.md" or contents:find("](" .. page.path .. ")", 1, true), page.path)
    end
  end)

  it("names only files that the checkout has", function()
    all_there("`(%l+/[%w_./*-]*)`", function(path)
      local top = path:match("^%l+")
      return top == "build" or path == "lua/x/y.lua" or not exists(top) or exists(path)
    end)
  end)

  it("names only tasks that make has", function()
    local rules = helpers.shell("MAKEFLAGS= make -qp requirements")
    all_there("`make (%l[%l-]*)[ `]", function(task) return rules:find("\n" .. task .. ":", 1, true) end)
  end)

  it("names only what the module and the header have", function()
    all_there("`moth%.([%a_]+)", function(name)
      local is_other = { h = true, so = true, dll = true, exe = true, x = true, internal = true } -- files, and patterns
      return is_other[name] or moth[name] ~= nil
    end)
    local header = files.read("src/moth.h") .. files.read("tools/cmake/scripts.cmake")
    all_there("`(moth_[%w_]+)", function(name) return header:find(name .. "%f[^%w_]") end)
  end)
end)
