local Server = require("spec.system.models.server")
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local support = require("spec.system.models.support")

local quote, reply = helpers.quote, Server.reply

local SHA256 = helpers.shell("printf weights | sha256sum"):match("%x+")
local SCRIPT = [[
package.path = "examples/?.lua;" .. package.path
print(require("download")({ repository = "a/b", commit = "c0ffee", files = { file = %q } }))]]
local GOOD, PAGE, TOKEN = reply(200, "weights"), "<!DOCTYPE html><title>Sign in</title>", "hf_madeUpForThisSpec"

describe("a download", function()
  local home, folder, server

  before_each(function()
    home, server = files.make_folder() .. "it's $a home", Server.open()
    folder = home .. "/.cache/moth/a/b"
  end)
  after_each(function()
    server:close()
    files.remove_folder(home:match(".*/"))
  end)

  local function put(path, bytes)
    helpers.shell("mkdir -p " .. quote(path:match(".*/")))
    return files.write(path, bytes)
  end

  -- The environment starts empty, so that the user's own token, cache and proxy play no part.
  local function fetch(replies, settings, sha256)
    local command = 'env -i PATH="$PATH" HOME=%s HF_ENDPOINT=http://127.0.0.1:%d/ %s %s %s'
    local script = put(home .. "/fetch.lua", SCRIPT:format(sha256 or SHA256))
    local moth = quote(helpers.build .. "/moth")
    return server:run(command:format(quote(home), server.port, settings or "", moth, quote(script)), replies)
  end

  local function succeeds(replies, settings, expected)
    local output, status, requests = fetch(replies, settings)
    assert.same({ expected or folder, 0, #replies }, { output:match("[^\n]*$"), status, #requests }, output)
    assert.equal("weights", files.read((expected or folder) .. "/file"))
    return requests, output
  end

  --- Puts a program on the PATH, and returns the setting.
  local function program(name, body)
    helpers.shell("chmod +x " .. quote(put(home .. "/bin/" .. name, "#!/bin/sh\n" .. body)))
    return ('PATH=%s/bin:"$PATH"'):format(quote(home))
  end

  it("comes from the pinned commit at HF_ENDPOINT, and is fetched and hashed once", function()
    assert.matches("^GET /a/b/resolve/c0ffee/file ", succeeds({ GOOD })[1])
    succeeds({}, program("sha256sum", "exit 1"))
  end)

  it("goes under HF_HOME, or else XDG_CACHE_HOME", function()
    local xdg = "XDG_CACHE_HOME=" .. quote(home .. "/xdg")
    succeeds({ GOOD }, xdg .. " HF_HOME=", home .. "/xdg/moth/a/b")
    succeeds({ GOOD }, xdg .. " HF_HOME=" .. quote(home .. "/hf"), home .. "/hf/moth/a/b")
    succeeds({}, "HF_HOME='~/hf'", home .. "/hf/moth/a/b")
    succeeds({}, "HOME= HF_HOME=" .. quote(home .. "/hf"), home .. "/hf/moth/a/b")
    assert.matches("set HOME or HF_HOME", (fetch({}, "HOME=")))
  end)

  it("is not needed for a file that Hugging Face's own cache has", function()
    local snapshot = "/models--a--b/snapshots/c0ffee/file"
    local shared = put(home .. "/.cache/huggingface/hub" .. snapshot, "weights")
    succeeds({})
    os.remove(shared)
    put(home .. "/elsewhere" .. snapshot, "weights")
    succeeds({}, "HF_HUB_CACHE='~/elsewhere'")
    put(home .. "/elsewhere" .. snapshot, PAGE)
    succeeds({ GOOD }, "HF_HUB_CACHE='~/elsewhere'")
    assert.equal(PAGE, files.read(home .. "/elsewhere" .. snapshot))
  end)

  it("is not needed for a good file in the cache, and replaces a bad one", function()
    put(folder .. "/file", "weights")
    succeeds({})
    for _, bytes in ipairs({ PAGE, "", "weigh", "WEIGHTS" }) do
      helpers.shell("touch -d 2001-01-01 " .. quote(put(folder .. "/file", bytes)))
      assert.equal(1, select(2, fetch({ reply(503, "") })))
      succeeds({ GOOD })
    end
  end)

  it("is made again when the pin changes", function()
    succeeds({ GOOD })
    fetch({ reply(200, "changed") }, "", helpers.shell("printf changed | sha256sum"):match("%x+"))
    assert.equal("changed", files.read(folder .. "/file"))
  end)

  for _, case in ipairs({
    { "no server", nil, "the server is unreachable", skips = true },
    { "401", reply(401, PAGE), "the server refuses (HTTP 401); is HF_TOKEN", skips = true },
    { "403", reply(403, PAGE), "the server refuses (HTTP 403)", skips = true },
    { "429", reply(429, PAGE), "the server refuses (HTTP 429)", skips = true },
    { "503", reply(503, PAGE), "the server refuses (HTTP 503)", skips = true },
    { "404", reply(404, PAGE), "The requested URL returned error: 404" },
    { "an HTML page", reply(200, PAGE), "the reply is not the file" },
    { "an empty body", reply(200, ""), "the reply is not the file" },
    { "a short body of no stated length", reply(200, "weigh", "Server: mock"), "the reply is not the file" },
    { "a body that breaks off", reply(200, "weigh", "Content-Length: 7"), "2 bytes" },
  }) do
    local fate = case.skips and "are skipped" or "fail"
    it(("that meets %s keeps nothing, and its specs %s"):format(case[1], fate), function()
      local output, status = fetch({ case[2] }, "HF_TOKEN=" .. TOKEN)
      assert.equal(1, status)
      assert.matches(case[3], output:match("cannot download %S+/a/b/resolve/c0ffee/file: (.*)%-%-model"), 1, true)
      assert.not_matches(TOKEN, output, 1, true)
      assert.equal("", files.list(folder))

      local message, skipped, spec = output:match("cannot download.*"), false, nil
      local function it(_, body) spec = body end
      support.needing(function() error(message, 0) end, it, function() skipped = true end)("a spec", function() end)
      assert.equal(case.skips or false, skipped)
      if not skipped then helpers.raises(spec, message) end
    end)
  end

  it("says that a proxy refuses, that curl is missing, or that the cache cannot be written", function()
    local proxied = ("HF_ENDPOINT=https://127.0.0.1:%d https_proxy=127.0.0.1:%d"):format(server.port, server.port)
    assert.matches("the server refuses (HTTP 403)", fetch({ reply(403, "") }, proxied), 1, true)
    assert.matches("curl is not installed", (fetch({}, program("curl", "exit 127"))))
    assert.matches("it was not saved as " .. home .. "/fetch.lua/", fetch({}, "HF_HOME='~/fetch.lua'"), 1, true)
  end)

  it("sends HF_TOKEN, or else the saved token", function()
    local function sent(settings)
      return select(3, fetch({ reply(403, "") }, settings))[1]:match("\r\nAuthorization:([^\r]*)")
    end
    assert.is_nil(sent())
    put(home .. "/.cache/huggingface/token", "hf_saved\n")
    put(home .. "/hf/token", "\239\187\191hf_home \r\n")
    assert.equal(" Bearer hf_saved", sent("HF_TOKEN="))
    assert.equal(" Bearer hf_home", sent("HF_HOME='~/hf'"))
    assert.equal(" Bearer hf_home", sent("HF_TOKEN_PATH='~/hf/token'"))
    assert.equal(" Bearer " .. TOKEN, sent("HF_TOKEN=" .. quote(" " .. TOKEN .. "\r\n")))
    assert.is_nil(sent("HF_HUB_DISABLE_IMPLICIT_TOKEN=true HF_TOKEN=" .. TOKEN))
  end)

  it("keeps the token from command lines, its output and other hosts, whatever .curlrc says", function()
    put(home .. "/.curlrc", "verbose\nlocation-trusted\n")
    local path = program("curl", 'cat /proc/$$/cmdline /proc/$PPID/cmdline >"$HOME/words"; PATH=${PATH#*:} curl "$@"')
    local redirects = { "Location: /moved", ("Location: http://localhost:%d/stored"):format(server.port) }
    local replies = { reply(307, "", redirects[1]), reply(302, "", redirects[2]), GOOD }
    local requests, output = succeeds(replies, path .. " HF_TOKEN=" .. TOKEN)
    assert.matches("^GET /moved .*" .. TOKEN, requests[2])
    assert.matches("--output", files.read(home .. "/words"), 1, true)
    assert.is_nil((requests[3] .. output .. files.read(home .. "/words")):find(TOKEN, 1, true))
  end)
end)
