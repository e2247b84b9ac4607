local input = require("moth.testing.input")

local real = input.real

return {
  {
    ops = "fourier",
    dtypes = { "float32", "float64" },
    large = function(n)
      local side = math.floor(math.sqrt(n))
      return { { real(n), "rfft", 1, n }, { real(side, side + 1, 2), "fft", 1, side } }
    end,
    { real(2, 6), "rfft", -1, 6 },
    { real(5, 2), "rfft", 1, 5, 0.5 },
    { real(2, 3, 2), "irfft", 2, 4 },
    { real(3, 2, 2), "irfft", -2, 5, scale = 0.2 },
    { real(2, 3, 2, 2), "fft", 2, 3 },
    { real(7, 2), "ifft", -1, 7 },
    { real(1), "rfft", 1, 1 },
    { real(0, 4, 2), "fft", 2, 4 },
  },
  {
    ops = "hann_window",
    dtypes = input.FLOATS,
    { 8, dtype = input.DTYPE },
    { 5, false, dtype = input.DTYPE },
    { 1, dtype = input.DTYPE },
    { 0, dtype = input.DTYPE },
  },
}
