# The CUDA backend, $(BUILD)/libmoth_cuda.so. NVCC= leaves it out. With EMULATE_CUDA=1, which is for the tests alone,
# the same sources are compiled for the host, against tests/cuda.

NVCC ?= $(if $(filter cuda,$(BACKENDS)),$(shell command -v nvcc || command -v /usr/local/cuda/bin/nvcc))
# Machine code for GeForce RTX 20 to 50 and for Hopper, as far as nvcc knows them, and PTX, which the driver compiles for
# any other GPU. The code for sm_80 also runs on sm_86 and sm_89.
CUDA_TARGETS ?= $(filter $(shell $(NVCC) --list-gpu-code),sm_75 sm_80 sm_90 sm_120) compute_80
# This is the level of the launch code alone, where more buys nothing but a longer build.
NVCCFLAGS ?= -O1

CUDA_ELEMENTS := float double float16 bfloat16 int32_t int64_t
CUDA_NAMES := $(filter-out ops/packed,$(patsubst backends/cuda/%.cu,%,$(wildcard backends/cuda/*/*.cu)))
CUDA_OBJECTS := $(patsubst %,$(BUILD)/objects/cuda/%.o,$(CUDA_ELEMENTS:%=ops/packed-%) $(CUDA_NAMES))
CXX_WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers
# Signed overflow is undefined in device code, so there is no -fwrapv, and the sanitizer reports it.
EMULATED_LANGUAGE := -x c++ -std=c++17 -Isrc -Ibackends -Itests/cuda/include -fno-strict-aliasing -ffp-contract=off -Wno-unknown-pragmas

ifdef EMULATE_CUDA
EMULATOR := $(patsubst tests/cuda/%.cpp,$(BUILD)/objects/emulator/%.o,$(wildcard tests/cuda/*.cpp))
# With a threshold of 0 every access calls AddressSanitizer, where the emulator looks at it too.
CUDA_COMPILE = $(CXX) $(EMULATED_LANGUAGE) $(CXX_WARNINGS) -fPIC -fvisibility=hidden -pthread -MMD -MP $(CFLAGS) -g1 \
	--param=asan-instrumentation-with-call-threshold=0 --param=asan-use-after-return=0
CUDA_LINK = $(CXX) -pthread $(CFLAGS) $(LDFLAGS)
else
# NVIDIA's installer, conda, pip and Debian each have a layout of their own.
CUDA_ROOT := $(abspath $(dir $(realpath $(shell command -v '$(NVCC)')))..)
folder_with = $(patsubst %/,%,$(dir $(firstword $(wildcard $(foreach each,$2,$(CUDA_ROOT)/$(each)/$1)))))
CUDA_LIBRARIES := $(call folder_with,libcublasLt.so*,lib64 lib targets/*/lib lib/$(MACHINE))
CUDA_HEADERS := $(call folder_with,cuda_runtime.h,include targets/*/include)
CUDA_PATHS = $(foreach folder,$(CUDA_LIBRARIES),-L$(folder) -Xlinker -rpath -Xlinker $(folder))
# Turing lacks an instruction, so its code is compiled apart.
CUDA_CODES = $(foreach target,$(subst $(comma), ,$(CUDA_TARGETS)),-gencode=arch=compute_$(if $(filter %_75,$(target)),75,80),code=$(target))
# As on the CPU, a product and a sum are rounded separately.
CUDA_COMPILE = $(NVCC) -std=c++17 -Isrc -Ibackends -fmad=false $(CUDA_CODES) -MMD -MP \
	$(addprefix -Xcompiler=,-fPIC -fvisibility=hidden -fwrapv $(CXX_WARNINGS)) $(NVCCFLAGS)
CUDA_LINK = $(NVCC) -Wno-deprecated-gpu-targets -Xlinker=--exclude-libs,ALL
CUDA_LIBS = $(CUDA_PATHS) -lcublasLt
endif

.PHONY: cuda
ifneq ($(EMULATE_CUDA)$(NVCC),)
cuda: $(BUILD)/libmoth_cuda.so
else
cuda:
	@$(if $(filter cuda,$(BACKENDS)),echo 'The CUDA backend is left out: there is no nvcc.')
endif

$(CUDA_ELEMENTS:%=$(BUILD)/objects/cuda/ops/packed-%.o): $(BUILD)/objects/cuda/ops/packed-%.o: \
		backends/cuda/ops/packed.cu backends/cuda/build.mk
	@mkdir -p $(@D)
	@echo 'CU $< ($*)'
	@$(CUDA_COMPILE) -DELEMENT=$* -c $< -o $@

$(BUILD)/objects/cuda/%.o: backends/cuda/%.cu backends/cuda/build.mk
	@mkdir -p $(@D)
	@echo 'CU $<'
	@$(CUDA_COMPILE) -c $< -o $@

# GCC takes an empty struct of CUB's for one that is not initialised.
$(BUILD)/objects/cuda/ops/prefix.o: CXX_WARNINGS += -Wno-maybe-uninitialized

# Before compute capability 8.0 its kernels are empty, and what they would call is unused.
$(BUILD)/objects/cuda/ops/flash.o: NVCCFLAGS += -diag-suppress=177

# fuse_cache.cu embeds these headers as text, which the compiler does not list.
$(BUILD)/objects/cuda/fuse/fuse_cache.o: $(addprefix backends/common/,scalar.h special.h scalar_ops.h)

# The emulator's functions are exported, so that a test can play a host with CUDA code of its own.
$(BUILD)/objects/emulator/%.o: tests/cuda/%.cpp backends/cuda/build.mk
	@mkdir -p $(@D)
	@echo 'CU $<'
	@$(CUDA_COMPILE) -fvisibility=default -fno-semantic-interposition -c $< -o $@

$(BUILD)/libmoth_cuda.so: $(CUDA_OBJECTS) $(EMULATOR)
	@echo 'LINK $@'
	@$(CUDA_LINK) -shared -Xlinker -z -Xlinker nodelete $^ $(CUDA_LIBS) -o $@
