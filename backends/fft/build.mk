# The Fourier transforms, $(BUILD)/libmoth_fft.so, where there is a C++ compiler and pocketfft's header. POCKETFFT names
# that file, and POCKETFFT= leaves them out. Debian 12 has it in gemmi-dev.

POCKETFFT ?= $(firstword $(wildcard $(addsuffix /pocketfft_hdronly.h,/usr/local/include /usr/include /usr/include/gemmi/third_party)))
WANTS_FFT := $(filter all fourier,$(OPS) $(KEPT_OPS))
FFT_LIBRARY := $(and $(WANTS_FFT),$(POCKETFFT),$(shell command -v $(firstword $(CXX))),$(BUILD)/libmoth_fft.so)
FFT_LANGUAGE = -std=c++11 -Isrc -Ibackends -idirafter $(dir $(POCKETFFT)) -ffp-contract=off

.PHONY: fft
core: fft
fft: $(FFT_LIBRARY)
	@$(if $(FFT_LIBRARY),,$(if $(WANTS_FFT),echo 'moth.fft is left out: it needs g++ and pocketfft (on Debian: gemmi-dev).'))

tidy/backends/fft/%: EMULATED_LANGUAGE = $(FFT_LANGUAGE)

# It takes no CFLAGS: with a sanitizer's, the templates would take minutes to compile. GCC warns of pocketfft's arrays.
$(BUILD)/libmoth_fft.so: backends/fft/pocketfft.cpp backends/common/fourier.h backends/fft/build.mk
	@mkdir -p $(@D)
	@echo 'CXX $<'
	@$(CXX) $(FFT_LANGUAGE) -Wall -Wextra -Wno-maybe-uninitialized -O3 $(CXXFLAGS) -fPIC -fvisibility=hidden -pthread -shared -s $(LDFLAGS) $< -o $@
