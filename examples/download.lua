--- Downloads a model's files from Hugging Face into the user's cache, and verifies them.

---@class download.Pin
---@field repository string
---@field commit string
---@field files table<string, string> the SHA-256 of each, by name

--- A variable of the environment, unless it is empty. A leading ~ is expanded, as huggingface_hub does.
---@param name string
---@return string?
local function variable(name)
  return (os.getenv(name) or ""):gsub("^~%f[/%z]", { ["~"] = os.getenv("HOME") }):match(".+")
end

---@param word string
---@return string
local function quote(word) return "'" .. word:gsub("'", [['\'']]) .. "'" end

-- Makes $path a file with the hash $sha256, and prints "ok", "mismatch", or curl's report of a failure.
-- A stamp records the size and time of a verified file, so that it is not hashed on every run.
-- curl reads the token from its input, and does not pass it on to another host, whatever .curlrc says.
local FETCH = [=[
stamp=$path.verified part=$path.part$$
state() { stat -L -c "$sha256 %s %y" -- "$path"; }
matches() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$sha256  -" ]; }
token() { { printenv HF_TOKEN | grep . || cat -- "$token_path"; } 2>/dev/null | tr -cd '!-~'; }
trap 'rm -f -- "$part"' EXIT; trap 'exit 1' INT TERM HUP

if [ -f "$path" ] && [ "$(state)" = "$(cat -- "$stamp" 2>/dev/null)" ]; then echo ok; exit; fi
if ! matches "$path"; then
  mkdir -p -- "${path%/*}" || exit
  if matches "$shared"; then
    ln -s -- "$(realpath -- "$shared")" "$part"
  else
    printf 'Downloading %s to %s\n' "$url" "${path%/*}" >&2
    report=$({ [ "$anonymous" ] || token | sed 's/^/Authorization: Bearer /'; } |
      curl --fail --no-verbose --no-location-trusted --location --progress-bar --connect-timeout 30 --speed-time 300 \
        --header @- --write-out '%{http_code} %{http_connect} %{errormsg}' --output "$part" --url "$url"
    ) || { printf '%s\n' "$? $report"; exit; }
    matches "$part" || { echo mismatch; exit; }
  fi
  mv -f -- "$part" "$path" || exit
fi
state >"$stamp"
echo ok]=]

-- The statuses of curl for an unknown proxy, an unknown host, no connection and a timeout.
local UNREACHABLE = { ["5"] = true, ["6"] = true, ["7"] = true, ["28"] = true }
local TRUE = { ["1"] = true, ON = true, TRUE = true, YES = true }

---@param outcome string what FETCH printed
---@param path string
---@return string
local function explain(outcome, path)
  if outcome == "mismatch" then return "the reply is not the file, as its SHA-256 differs; is it a proxy's page?" end
  local status, http, proxy, reason = outcome:match("^(%d+) (%d+) (%d+) (.*)")
  if not status then return outcome:find("^127") and "curl is not installed" or "it was not saved as " .. path end
  if UNREACHABLE[status] then return ("the server is unreachable (%s)"):format(reason) end
  local code = assert(tonumber(http == "000" and proxy or http))
  if code == 401 then return "the server refuses (HTTP 401); is HF_TOKEN, or the saved token, missing or expired?" end
  if code == 403 or code == 407 or code == 429 or code >= 500 then
    return ("the server refuses (HTTP %d)"):format(code)
  end
  return reason
end

--- Returns the folder that has the pinned files. Any that is missing or differs is downloaded.
---@param pin download.Pin
---@return string
return function(pin)
  local home = variable("HOME")
  local cache = variable("XDG_CACHE_HOME") or (home and home .. "/.cache")
  local root = variable("HF_HOME") or cache or error("set HOME or HF_HOME, to say where models are kept", 0)
  local hf_home, folder = variable("HF_HOME") or cache .. "/huggingface", root .. "/moth/" .. pin.repository
  local hf_cache = variable("HF_HUB_CACHE") or hf_home .. "/hub"
  local endpoint = (variable("HF_ENDPOINT") or "https://huggingface.co"):gsub("/+$", "")

  local names = {}
  for name in pairs(pin.files) do
    names[#names + 1] = name
  end
  table.sort(names)
  for _, name in ipairs(names) do
    local settings, script =
      {
        url = ("%s/%s/resolve/%s/%s"):format(endpoint, pin.repository, pin.commit, name),
        path = folder .. "/" .. name,
        sha256 = pin.files[name],
        shared = ("%s/models--%s/snapshots/%s/%s"):format(hf_cache, pin.repository:gsub("/", "--"), pin.commit, name),
        token_path = variable("HF_TOKEN_PATH") or hf_home .. "/token",
        anonymous = TRUE[(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN") or ""):upper()] and "yes" or "",
      }, FETCH
    for key, value in pairs(settings) do
      script = ("%s=%s\n%s"):format(key, quote(value), script)
    end
    local pipe = assert(io.popen(script))
    local outcome = pipe:read("*a"):gsub("%s+$", "")
    pipe:close()
    if outcome ~= "ok" then
      local message = "cannot download %s: %s\nTo use a folder that has the model, name it with --model."
      error(message:format(settings.url, explain(outcome, settings.path)), 0)
    end
  end
  return folder
end
