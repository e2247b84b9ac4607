--- Loop nests as generated C. Each test runs the launcher with a cache of its own.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

local quote, shell = helpers.quote, helpers.shell

--- Runs a step by blocks and then as generated C, as far as it can, and prints how many loops were generated.
local STEP = [[
  local moth = require("moth")
  local step = moth.compile(function(x) return ((x:slice(1, 2) - x:slice(1, 1, -2)):square():sum(2) + 1):sqrt() end)
  local x = moth.range(1, 30000):sin():view({ -1, 3 })
  local expected = moth.scope(step, x)
  for _ = 1, 5 do assert(moth.scope(step, x):equal(expected)) end
  local generated = moth.wait_for_loops()
  assert(moth.scope(step, x):equal(expected))
  print(generated > 0 and "generated" or "blocks")
]]

local folder, cache

local function run(code, compiler, before)
  local prefix = ("%s XDG_CACHE_HOME=%s MOTH_CC=%s"):format(before or "", quote(folder), quote(compiler))
  local output, status = helpers.launch({ "-e", code }, prefix)
  assert.equal(0, status, output)
  return output
end

local function script(name, text)
  files.write(folder .. "/" .. name, "#!/bin/sh\n" .. text .. "\n")
  shell("chmod +x " .. quote(folder .. "/" .. name))
  return folder .. "/" .. name
end

local function entries() return (shell("ls " .. quote(cache)):gsub("%x+%.so\n", "entry ")) end

describe("generated loops", function()
  before_each(function()
    folder = shell("mktemp -d"):match("[^\n]+")
    cache = folder .. "/moth/loops"
  end)

  after_each(function() shell("rm -rf " .. quote(folder)) end)

  it("have the bits of the block executor on random programs", function()
    local is_sanitized = shell("ldd " .. quote(helpers.build .. "/moth")):find("libasan")
    local compiler = is_sanitized and script("cc", 'exec cc "$@" -O1 -fsanitize=address') or "cc"
    local code = [[
      local moth, nests = require("moth"), require("spec.support.nests")
      for seed = 101, 100 + (tonumber(os.getenv("MOTH_NESTS")) or 8) do
        nests.check(seed, function(compare)
          moth.configure({ cc = %q })
          local generated, used = moth.wait_for_loops()
          assert(generated == used, "a loop did not compile")
          compare()
          moth.configure({ cc = false })
        end)
      end
      print(select(2, moth.wait_for_loops()))
    ]]
    assert.is_true(tonumber(run(code:format(compiler), "")) > 8)
  end)

  it("are compiled in the background once they are busy, and kept in a private folder", function()
    local busy = [[
      local moth = require("moth")
      local step, x = moth.compile(function(x) return x * x + x end), moth.ones({ 100000 })
      for _ = 1, %d do moth.scope(step, x) end
    ]]
    local noting = script("noting", ('echo called >>%s/calls; exec cc "$@"'):format(quote(folder)))
    run(busy:format(3), noting)
    assert.equal("noting\n", (shell("ls " .. quote(folder))))
    run(busy:format(200) .. "moth.configure({ cc = false })", noting)
    shell(("timeout 60 sh -c 'while ls %s | grep -q -- -; do sleep 0.1; done'"):format(cache))
    assert.equal("entry ", entries())
    assert.equal("700\n", (shell("stat -c %a " .. quote(cache))))
    run(busy:format(200) .. "assert(moth.wait_for_loops() == 1)", noting)
    assert.equal("called\n", (shell("cat " .. quote(folder .. "/calls"))))
  end)

  it("give way to blocks if the compiler is missing, fails or writes rubbish", function()
    local rubbish = script("rubbish", 'while [ "$1" != -o ]; do shift; done; echo rubbish >"$2"')
    for _, compiler in ipairs({ "no such; compiler", "false", "true", rubbish }) do
      assert.matches("blocks\n$", run(STEP, compiler))
    end
    assert.equal("generated\n", run(STEP, "cc"))
  end)

  it("give way to blocks on a full disk", function()
    for _, blocks in ipairs({ 0, 8 }) do -- too few for the source, and for the library
      assert.matches("blocks\n$", run(STEP, "cc", ("trap '' XFSZ; ulimit -f %d;"):format(blocks)))
      assert.equal("", entries())
    end
  end)

  it("are compiled again where an entry is damaged", function()
    run(STEP, "cc")
    for _, damage in ipairs({ "truncate -s 3000", "truncate -s 0", "sed -i s/moth_generated/moth_Generated/" }) do
      shell(("%s %s/*.so"):format(damage, quote(cache)))
      assert.matches("blocks\n$", run(STEP, "false"))
      assert.equal("generated\n", run(STEP, "cc"))
    end
  end)

  it("are not loaded from a folder that others can write", function()
    run(STEP, "cc")
    assert.equal("generated\n", run(STEP, "false"))
    shell("chmod go+w " .. quote(cache))
    assert.matches("blocks\n$", run(STEP, "cc"))
  end)

  it("serve several processes at once", function()
    local one = ("XDG_CACHE_HOME=%s MOTH_CC=cc %s -e %s &"):format(
      quote(folder),
      quote(helpers.build .. "/moth"),
      quote(STEP)
    )
    assert.equal(("generated\n"):rep(3), (shell(("{ %s wait; }"):format(one:rep(3)))))
    assert.matches("^[entry ]+$", entries())
  end)

  it("have no text or number of the script in their source", function()
    local code = [[
      local moth = require("moth")
      local library = moth.library("marked")
      library:def("marked(Tensor x) -> Tensor")
      library:impl("marked", function(x) return x:div(73519, { rounding_mode = "floor" }) + x end)
      moth.compile(moth.ops.marked.marked)(moth.ones({ 61347 }))
      moth.save_loops(%q)
    ]]
    run(code:format(folder .. "/loops.c"), "")
    local source = shell("cat " .. quote(folder .. "/loops.c"))
    assert.matches("moth_loop_add", source)
    assert.is_nil(source:find("marked") or source:find("73519") or source:find("61347"))
  end)
end)
