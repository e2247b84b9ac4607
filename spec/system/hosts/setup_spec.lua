--- tools/setup.sh, on a made-up system that has only the programs that each test gives it.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

local ECHO = 'echo "${0##*/} $*" >&2'

--- `programs` has the shell code of each. The system is a Debian without packages, unless they say otherwise.
local function set_up(task, programs)
  local folder = files.make_folder()
  local system = { ["dpkg-query"] = "exit 1", ["apt-get"] = ECHO, id = "echo 0" }
  for name, code in pairs(programs) do
    system[name] = code or nil
  end
  for name, code in pairs(system) do
    helpers.shell("chmod +x " .. files.write(folder .. name, "#!/bin/sh\n" .. code))
  end
  helpers.shell("for name in cat env grep mkdir realpath rm; do ln -s $(command -v $name) " .. folder .. "; done")
  local output, status =
    helpers.shell(("timeout 10 env PATH=%s tools/setup.sh %s %stools"):format(folder, task, folder))
  files.remove_folder(folder)
  return output, status
end

local function expect(wanted_status, pattern, output, status)
  assert.equal(wanted_status, status, output:sub(1, 2000))
  assert.matches(pattern, output)
end

describe("the set-up of a task", function()
  it("installs only the packages that are missing", function()
    local all_but_gcc = 'case $* in *" gcc") exit 1 ;; esac; echo install ok installed'
    expect(0, "\napt%-get install [^\n]*recommends gcc\n$", set_up("demo", { ["dpkg-query"] = all_but_gcc }))
  end)

  it("takes luajit2, unless the system has the LuaJIT that conflicts with it", function()
    expect(0, " libluajit2%-5.1%-dev .* luajit2 ", set_up("test", {}))
    local only_luajit = 'case $* in *" libluajit-5.1-2") echo install ok installed ;; esac'
    expect(0, " libluajit%-5.1%-dev .* luajit ", set_up("test", { ["dpkg-query"] = only_luajit }))
  end)

  it("uses sudo for a user, or else says what root should run", function()
    expect(0, "\nsudo apt%-get update", set_up("demo", { id = "echo 1000", sudo = ECHO }))
    expect(1, "no sudo. As root, run: apt%-get install gcc ", set_up("demo", { id = "echo 1000" }))
  end)

  it(
    "lists the packages on another system, and goes on",
    function() expect(0, "^This is not Debian.* gcc ", set_up("demo", { ["dpkg-query"] = false })) end
  )

  it("without conda says which test is skipped, or stops before it installs anything", function()
    expect(0, "NumPy.* will be skipped", set_up("test", {}))
    expect(1, "^'lint' needs micromamba, mamba or conda", set_up("lint", {}))
  end)

  for _, name in ipairs({ "micromamba", "mamba", "conda" }) do
    it("takes conda-forge's packages with " .. name, function()
      local output, status = set_up("lint", { [name] = ECHO .. '; mkdir "$5"' })
      expect(0, "\n" .. name .. " create [^\n]* %-c conda%-forge stylua ", output, status)
    end)
  end
end)
