--- Simulation loops in a program that ships, and at a size that would not fit unfused.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

local quote, shell = helpers.quote, helpers.shell

local HOST = [[
#include <lauxlib.h>
#include <lualib.h>
#include <moth.h>

moth_status moth_add_saved_loops(moth_context *context);

int main(int count, char **words) {
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    if (count != 2 || moth_open(L) != MOTH_OK || moth_add_saved_loops(moth_lua_context(L)) != MOTH_OK)
        return 1;
    return luaL_dostring(L, words[1]) ? fputs(lua_tostring(L, -1), stderr) : 0;
}
]]

local HOST_WITH_JOBS = [[
#include <lauxlib.h>
#include <lualib.h>
#include <moth.h>

static void run_jobs(void *calls, int count, void (*job)(void *work, int index), void *work) {
    ++*(int *)calls;
    while (count > 0)
        job(work, --count);
}

int main(int count, char **words) {
    int calls = 0;
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    moth_config config = {.threads = 4, .parallel_for = run_jobs, .parallel_data = &calls};
    if (count != 2 || moth_init(&config) != MOTH_OK || moth_open(L) != MOTH_OK)
        return 1;
    return luaL_dostring(L, words[1]) ? fputs(lua_tostring(L, -1), stderr) : calls == 0;
}
]]

local GRAVITY = [[
  local moth = require("moth")
  local function gravity(x)
    local offsets = x:unsqueeze(1) - x:unsqueeze(2)
    return (offsets * (offsets:square():sum(3, true) + 0.01) ^ -1.5):sum(2)
  end
  local function bodies(count) return moth.range(1, 3 * count):square():sin():view({ count, 3 }) end
]]

--- Builds the program `host` from a text and the other C files of the folder.
local function build_host(folder, text)
  files.write(folder .. "/host.c", text)
  local build = shell("realpath " .. quote(helpers.build)):match("[^\n]+")
  local output, status = shell(
    ("cc -Isrc -fno-math-errno -O2 -Wall -Werror -DMOTH_LOOPS_LINKED %s/*.c -L%s -Wl,-rpath,%s -o %s/host "):format(
      quote(folder),
      quote(build),
      quote(build),
      quote(folder)
    ) .. "-lmoth -lm $(pkg-config --cflags --libs luajit)"
  )
  assert.equal(0, status, output)
end

describe("simulation loops", function()
  it("run as generated C in a host that has no compiler, at other sizes too", function()
    local folder = shell("mktemp -d"):match("[^\n]+")
    finally(function() shell("rm -rf " .. quote(folder)) end)
    local play = GRAVITY
      .. [[
      local step = moth.compile(gravity)
      for _ = 1, 6 do moth.scope(step, bodies(300)) end
      print(("%.17g"):format(step(bodies(411)):to("float64"):square():sum():item()))
    ]]
    local by_blocks = helpers.launch({ "-e", play .. ("moth.save_loops(%q)"):format(folder .. "/loops.c") }, "MOTH_CC=")
    build_host(folder, HOST)
    local checked = play .. "local generated, used = moth.wait_for_loops() assert(used > 0 and generated == used)"
    assert.same({ by_blocks, 0 }, { shell(("PATH= %s/host %s"):format(quote(folder), quote(checked))) })
  end)

  it("are compiled in the background by no thread, in a host that has a job system", function()
    local folder = shell("mktemp -d"):match("[^\n]+")
    finally(function() shell("rm -rf " .. quote(folder)) end)
    build_host(folder, HOST_WITH_JOBS)
    local play = GRAVITY
      .. [[
      local function check_threads() assert(io.open("/proc/self/status"):read("*a"):find("\nThreads:%s+1\n")) end
      moth.configure({ cc = "cc" })
      local step = moth.compile(gravity)
      for _ = 1, 20 do moth.scope(step, bodies(1000)) check_threads() end
      assert(moth.wait_for_loops() > 0)
      moth.scope(step, bodies(1000))
      moth.fft.fft(moth.ones({ 256, 1024 }))
      check_threads()
    ]]
    assert.same(
      { "", 0 },
      { shell(("XDG_CACHE_HOME=%s %s/host %s"):format(quote(folder), quote(folder), quote(play))) }
    )
  end)

  it("need memory in proportion to 20,000 bodies, with the gradient too", function()
    local code = GRAVITY
      .. [[
      moth.configure({ max_bytes = 16 * 2 ^ 20 })
      local x = bodies(20000)
      local pulls = moth.scope(moth.compile(gravity), x)
      local offsets = x - x[7]
      assert(pulls[7]:allclose((offsets * (offsets:square():sum(2, true) + 0.01) ^ -1.5):sum(1), 1e-4))
      local slopes = moth.scope(moth.compile(moth.grad(function(y) return gravity(y):square():mean() end)), x)
      assert(slopes:sum(1):abs():amax():item() < 1e-4 * slopes:abs():sum():item(), "a shift of all changes nothing")
    ]]
    assert.same({ "", 0 }, { helpers.launch({ "-e", code }, "MOTH_CC=") })
  end)
end)
