local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.system.models.support")

local ResNet18, image, preprocess = require("resnet.model"), require("resnet.image"), require("resnet.preprocess")
local hub, raises, recorded = require("hub"), helpers.raises, support.recorded

describe("ResNet-18", function()
  local given = support.needing(ResNet18.download, it, pending)

  given("has timm's input, and its logits within 1e-3", function(folder)
    local model, expected = ResNet18.from_pretrained(folder), moth.load(recorded .. "resnet.safetensors")
    for _, name in ipairs({ "cat.jpg", "tall.png" }) do
      local input = preprocess(image.read(recorded .. name), model.config.pretrained_cfg)
      support.within(1e-3, expected[name .. " row sums"], input:to("float64"):sum(-1)) -- a level of a pixel is 0.017
      support.within(1e-3, expected[name], model(input))
    end
  end)

  given("names the class, under the profiler", function(folder)
    local words = { "--mode", "profile", "examples/resnet.lua", "--model", folder, recorded .. "cat.jpg" }
    local output, status = helpers.launch(words)
    assert.equal(0, status, output)
    assert.matches("cat.jpg\n +94.9%d%%  Egyptian cat\n", output)
    assert.matches("\nconv2d +20 ", output)
  end)

  given("takes names from a classes.txt of any line ending, or from its config", function(folder)
    local copy, classes = support.scratch(finally), hub.read("examples/resnet/classes.txt")
    helpers.shell(("cp -r examples/*.lua examples/resnet %s"):format(copy))
    helpers.shell(("ln -s %s/model.safetensors %s"):format(helpers.quote(folder), copy))
    local function run(text, label_names)
      local config = hub.read_json(folder .. "/config.json")
      config.label_names = label_names
      support.write(copy .. "/config.json", require("dkjson").encode(config))
      support.write(copy .. "/resnet/classes.txt", text)
      local output, status = helpers.launch({ copy .. "/resnet.lua", "--model", copy, recorded .. "cat.jpg" })
      return status .. " " .. output
    end
    assert.matches("^0 .*%%  Egyptian cat\n", run("\239\187\191" .. classes:gsub("\n", " \r\n\r\n")))
    assert.matches("^0 .*%%  Egyptian cat\n", run(classes:match("tench.*")))
    assert.matches("^1 .*/classes.txt has 999 names", run((classes:gsub("tench\n", ""))))
    assert.matches("^0 [^%%]*%%  Chelsea\n", run(classes, { ["285"] = "Chelsea" }))
  end)
end)

describe("an image", function()
  for name, expected in pairs(moth.load(recorded .. "images.safetensors")) do
    it(
      "has Pillow's pixels: " .. name,
      function() support.within(0, expected, image.read(recorded .. "images/" .. name)) end
    )
  end

  it("that is cut off, corrupt or of another format is an error that names it", function()
    local path = support.scratch(finally) .. "/image"
    local png, jpeg = hub.read(recorded .. "tall.png"), hub.read(recorded .. "cat.jpg")
    local function refused(bytes, reason)
      support.write(path, bytes)
      raises(function() image.read(path) end, path, reason)
    end
    for _, length in ipairs({ 8, 20, 200, 7000 }) do
      refused(png:sub(1, length), "the PNG is damaged")
      refused(jpeg:sub(1, length), "the JPEG is damaged")
    end
    refused(png:sub(1, 999) .. "moth" .. png:sub(1004), "the PNG is damaged")
    refused(jpeg:gsub("\255\192(...)....", "\255\192%1\240\0\240\0", 1), "61440 x 61440 pixels are too many")
    refused("GIF89a", "neither a PNG nor a JPEG")
    refused("", "it is empty")
    refused("<!DOCTYPE html>", "it is a web page")
  end)

  it("from a camera is turned upright, and damaged EXIF data is ignored", function()
    local path, jpeg = support.scratch(finally) .. "/photo", hub.read(recorded .. "cat.jpg")
    local stored = image.read(recorded .. "cat.jpg")
    local function check(expected, tiff)
      local segments = "\255\254\0\4hi\255\225\0" .. string.char(#tiff + 8) .. "Exif\0\0" .. tiff
      support.within(0, expected, image.read(support.write(path, jpeg:sub(1, 2) .. segments .. jpeg:sub(3))))
    end
    local little = "II*\0\8\0\0\0\2\0" .. "\0\1\3\0\1\0\0\0\7\0\0\0" .. "\18\1\3\0\1\0\0\0"
    local big = "MM\0*\0\0\0\8\0\1" .. "\1\18\0\3\0\0\0\1\0"
    local function turned(t) return t:flip(1):transpose(1, 2) end -- a quarter, clockwise
    for orientation, expected in ipairs({
      stored,
      stored:flip(2),
      turned(turned(stored)),
      stored:flip(1),
      turned(stored):flip(2),
      turned(stored),
      turned(stored):flip(1),
      turned(turned(turned(stored))),
      stored,
    }) do
      check(expected, little .. string.char(orientation, 0, 0, 0))
      check(expected, big .. string.char(orientation, 0, 0))
    end
    for _, damaged in ipairs({ "", "II*", little, "MM\0*\255\255\255\255", "MM\0*\0\0\0\8\255\255" }) do
      check(stored, damaged)
    end
  end)

  it("of one pixel, or one row, can be resized", function()
    local config = { input_size = { 3, 4, 4 }, crop_pct = 0.8, mean = { 0, 0, 0 }, std = { 1, 1, 1 } }
    for interpolation, width in pairs({ bicubic = 1, bilinear = 900 }) do
      config.interpolation = interpolation
      local input = preprocess(moth.full({ 1, width, 3 }, 51, { dtype = "uint8" }), config)
      support.within(1e-6, moth.full({ 1, 3, 4, 4 }, 0.2), input)
    end
  end)
end)
