--- `moth.stft`: the short-time Fourier transform, like torch.stft.
local Complex = require("moth.wrappers.complex")
local arguments = require("moth.fft.arguments")
local errors = require("moth.internal.errors")
local fft = require("moth.fft")
local moth = require("moth")

jit.off(true, true)

local SIGNATURE = [[x:tensor n_fft:size hop_length:size? win_length:size? window:tensor? center:boolean?
  pad_mode:string? normalized:boolean? onesided:boolean? return_complex:boolean?]]
local bind = arguments("stft", SIGNATURE)

--- The frames of a real signal or of a batch of them, each along the last dimension.
local function frames_of(x, args)
  local n, half = args.n_fft, math.floor(args.n_fft / 2)
  if args.center ~= false then x = x:unsqueeze(1):pad({ half, half }, args.pad_mode or "reflect"):squeeze(1) end
  if x:size(-1) < n then errors.raise("stft: the signal is shorter than n_fft, which is %d", n) end
  return x:unfold(-1, n, args.hop_length or math.max(math.floor(n / 4), 1))
end

--- The window, in the middle of a frame; nil if that is all ones.
local function window_of(x, args)
  local n, length, window = args.n_fft, args.win_length or args.n_fft, args.window
  errors.check(length <= n, "stft", "win_length", "at most n_fft", length)
  if window and (window:ndim() ~= 1 or window:size(1) ~= length) then
    errors.raise("stft: the window must be a vector of win_length, which is %d", length)
  end
  if length == n then return window end
  local before = math.floor((n - length) / 2)
  window = window or moth.ones({ length }, { dtype = x:dtype(), device = x:device() })
  return window:pad({ before, n - length - before })
end

--- Gives frequencies by frames, for a signal or for each of a batch.
---@return moth.Tensor
return function(...)
  local args = bind(...)
  local x = args.x
  if x:ndim() < 1 or x:ndim() > 2 then errors.raise("stft: needs 1 or 2 dimensions, got %d", x:ndim()) end
  local frames = Complex:is(x) and Complex:from(frames_of(x:real(), args), frames_of(x:imag(), args))
    or frames_of(x, args)
  local window = window_of(x, args)
  frames = window and frames * window or frames
  if args.onesided and Complex:is(frames) then errors.raise("stft: a complex signal has no one-sided spectrum") end
  local transform = (args.onesided == false or Complex:is(frames)) and fft.fft or fft.rfft
  local spectra = transform(frames, { norm = args.normalized and "ortho" or nil }).inner:transpose(-2, -3)
  return args.return_complex == false and spectra or Complex:wrap(spectra)
end
