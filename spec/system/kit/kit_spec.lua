--- The folder of `make gpu-kit`, for the emulated GPU. Short specs stand for its long ones.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")

local PASSES = [[it("takes no library from the system but those of C and C++, and OpenBLAS", function()
  local moth = require("moth")
  moth.save("x.safetensors", { x = moth.linalg.inv(moth.eye(9, { device = "cuda" })) })
  for library in io.open("/proc/self/maps"):read("*a"):gmatch(" (/usr/%S+%.so%S*)") do
    local name = library:match("([%a_]+)[^/]*$")
    assert((" ld libc libm libgcc_s libstdc libopenblasp "):find(" " .. name .. " "), library)
  end
  assert.matches("/kit/modules/", package.searchpath("luassert", package.path))
end)]]

describe("the GPU kit", function()
  local folder

  before_each(function()
    folder = files.make_folder()
    helpers.shell(("cp -r %s/moth-gpu-kit %skit && mkdir %sbin"):format(helpers.build, folder, folder))
    for name in helpers.shell(("ls %skit/spec/system/cuda/*_[sc][pa][es][ce].lua"):format(folder)):gmatch("%S+") do
      files.write(
        name,
        name:find("matrix") and 'it("runs across blocks", function() assert(os.getenv("MOTH_SHARE")) end)' or PASSES
      )
    end
  end)
  after_each(function() helpers.shell("rm -r " .. folder) end)

  local function run(words, variables)
    local command = "cd %s && env -i PATH=%sbin:/usr/bin:/bin LSAN_OPTIONS=intercept_tls_get_addr=0 %s kit/run %s"
    local _, status = helpers.shell(command:format(folder, folder, variables or "", words))
    return files.read(folder .. "report.md"), status
  end

  local function program(name, text)
    helpers.shell("chmod +x " .. files.write(folder .. "bin/" .. name, "#!/bin/sh\n" .. text .. "\n"))
  end

  it("runs its three parts outside the checkout, and writes one report", function()
    program("compute-sanitizer", ('echo "$2" >>%stools; shift 6; exec "$@"'):format(folder))
    program("python3", '[ "$1" = -B ] || exit 1; echo PyTorch; while read -r _; do echo 1 8; done')
    local report, status = run("", "ONLY='add, in a scope'")
    assert.equal(0, status, report)
    assert.matches(
      "Testing on emulated GPU.*## tests.*## sanitizer.*## bench.*| 4%-element add, in a scope | %d",
      report
    )
    assert.equal(4, select(2, report:gsub("\nPassed, after", "")), report)
    assert.equal("initcheck\nmemcheck\nracecheck\nsynccheck\n", (helpers.shell("sort -u " .. folder .. "tools")))
  end)

  it("reports a test that fails, a sanitizer's finding, and a peer that disagrees", function()
    files.write(folder .. "kit/spec/system/cuda/sparse_spec.lua", 'it("is planted", function() error("broken") end)')
    program("compute-sanitizer", "echo '========= Invalid __global__ write'; exit 1")
    program("python3", '[ "$1" = -B ] || exit 1; echo PyTorch; while read -r _; do echo 1 9; done')
    local report, status = run("", "ONLY='add, in a scope'")
    assert.matches("not ok %d+ %- is planted.*Invalid __global__ write.*gave 8, not 9", report)
    assert.same({ 3, 1 }, { select(2, report:gsub("\nFAILED, after", "")), status }, report)
  end)

  it("stops at once where there is no GPU", function()
    local report, status = run("", "MOTH_EMULATED_GPUS=0")
    assert.same({ true, false, 1 }, { report:find("finds no GPU") ~= nil, report:find("## tests") ~= nil, status })
  end)
end)
