--- moth.fft and moth.stft.
local as_recorded = require("spec.support.as_recorded")
local complex = require("moth.wrappers.complex")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, fft, raises = helpers.close, moth.fft, helpers.raises

local DOUBLE = { dtype = "float64" }

describe("a Fourier transform", function()
  it("has PyTorch's results and gradients", function()
    for _, name in ipairs({ "fft", "ifft", "rfft", "irfft" }) do
      local one, two = fft[name], fft[name .. "2"]
      as_recorded(name, one, { 2, 6 })
      as_recorded(name .. " padded", function(x) return one(x, 7, 1, "ortho") end, { 3, 2 })
      as_recorded(name .. " cut", function(x) return one(x, { n = 3, norm = "forward" }) end, { 5 })
      as_recorded(name .. "2", two, { 3, 4 })
      as_recorded(name .. "2 resized", function(x) return two(x, { 2, 5 }, { 3, 1 }) end, { 3, 1, 3 })
      if name ~= "rfft" then as_recorded(name .. " complex", function(x) return one(complex:wrap(x)) end, { 4, 2 }) end
    end
    as_recorded(
      "fftfreq",
      function() return moth.cat({ fft.fftfreq(4), fft.fftfreq(5, 0.1), fft.rfftfreq(4), fft.rfftfreq(5, 2) }) end
    )
  end)

  it("finds one frequency at any length, a large prime too", function()
    for _, n in ipairs({ 7, 1024, 1155, 100003 }) do
      local wave = (moth.range(0, n - 1, DOUBLE) * (2 * math.pi * 3 / n)):cos()
      local spectrum = fft.rfft(wave, { norm = "forward" })
      close({ 0.5, 0.5 }, { spectrum:real()[4], spectrum:abs():sum() }, 1e-9)
      assert.is_true(fft.irfft(spectrum, n, -1, "forward"):allclose(wave, 0, 1e-12))
    end
  end)

  it("gives each line the same in a batch that is cut into blocks", function()
    moth.seed(1)
    local x = moth.randn({ 2, 1030, 70 })
    local whole = fft.rfft(x, { dim = 2 })
    assert.is_true(whole:allclose(fft.rfft(x:transpose(2, 3)):transpose(2, 3), 0, 1e-4))
    assert.is_true(whole[2]:select(2, 70):allclose(fft.rfft(x[2]:select(2, 70)), 0, 1e-4))
  end)

  it("runs under every transform", function()
    moth.seed(2)
    local x = moth.randn({ 3, 6 }, DOUBLE)
    local function filtered(row) return fft.irfft((fft.rfft(row) * fft.rfft(row:sin()):conj()):exp() / 100) end
    local expected = filtered(x)
    moth.testing.gradcheck(filtered, x[1] / 4, { check_forward_ad = true })
    close(expected, moth.vmap(filtered)(x))
    close(expected, moth.compile(filtered)(x))
    close(expected, moth.trace(filtered, x:flip(1))(x))
    close(expected, filtered(require("moth.wrappers.lazy"):wrap(x)))
    assert.same({ 3, 6 }, filtered(x:to("meta")):shape())
    local function round_trip(rows) return fft.ifft(fft.fft(rows, { norm = "ortho" }), { norm = "ortho" }):real() end
    close(x, moth.trace(round_trip, moth.dynamic(x:narrow(2, 1, 4), { [2] = "n" }))(x))
  end)

  it("takes integers and empty batches, and refuses what is wrong", function()
    close({ { 3, 0 }, { -1, 0 } }, fft.fft(helpers.ints({ 1, 2 })))
    assert.same({ 0, 3 }, fft.rfft(moth.zeros({ 0, 4 })):shape())
    local x = moth.ones({ 4 })
    raises(function() fft.fft(moth.zeros({ 0 })) end, "fft: the number of points must be at least 1")
    raises(function() fft.rfft(fft.fft(x)) end, "rfft: needs a real tensor")
    raises(function() fft.fft(x, { dim = 2 }) end, "dimension 2 is out of range")
    raises(function() fft.fft2(x) end, "fft2: dimension -2 is out of range")
    raises(function() fft.fft(x, { norm = "unit" }) end, "norm must be")
    raises(function() fft.fft(x, { size = 4 }) end, 'no argument "size"')
    raises(function() fft.fft(x, 2.5) end, "n must be an integer")
    raises(function() fft.fft(x:to("float16")) end, "float32 or float64")
  end)
end)

describe("stft", function()
  it("has PyTorch's results and gradients", function()
    local stft = moth.stft
    as_recorded("stft", function(x, w) return stft(x, 8, 3, { window = w }) end, { 2, 11 }, { 8 })
    local short = { win_length = 5, center = false, normalized = true }
    as_recorded("stft short window", function(x) return stft(x, 8, short) end, { 12 })
    local two_sided = { pad_mode = "constant", onesided = false, return_complex = false }
    as_recorded("stft two-sided", function(x) return stft(x, 5, 4, two_sided) end, { 9 })
    as_recorded("stft complex", function(x) return stft(complex:wrap(x), 4, 2) end, { 6, 2 })
  end)

  it("refuses a signal or a window that does not fit", function()
    raises(function() moth.stft(moth.ones({ 4 }), 8, { center = false }) end, "shorter than n_fft")
    raises(function() moth.stft(moth.ones({ 20 }), 8, { window = moth.hann_window(6) }) end, "win_length")
  end)
end)
