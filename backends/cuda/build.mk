# The CUDA backend, $(BUILD)/libmoth_cuda.so. NVCC= leaves it out. With EMULATE_CUDA=1, which is for the tests alone,
# the same sources are compiled for the host, against tests/cuda.

NVCC ?= $(if $(filter cuda,$(BACKENDS)),$(shell command -v nvcc || command -v /usr/local/cuda/bin/nvcc))
# Machine code for these, and PTX, which the driver compiles for a later GPU.
CUDA_TARGETS ?= sm_80,sm_90,compute_80
# This is the level of the launch code alone, where more buys nothing but a longer build.
NVCCFLAGS ?= -O1

CUDA_ELEMENTS := float double float16 bfloat16 int32_t int64_t
CUDA_NAMES := $(filter-out ops/packed,$(patsubst backends/cuda/%.cu,%,$(wildcard backends/cuda/*/*.cu)))
CUDA_OBJECTS := $(patsubst %,$(BUILD)/objects/cuda/%.o,$(CUDA_ELEMENTS:%=ops/packed-%) $(CUDA_NAMES))
CXX_WARNINGS := -Wall -Wextra -Wshadow -Wno-missing-field-initializers
EMULATED_LANGUAGE := -x c++ -std=c++17 -Isrc -Ibackends -Itests/cuda/include -fwrapv -fno-strict-aliasing -ffp-contract=off \
	-Wno-unknown-pragmas

ifdef EMULATE_CUDA
EMULATOR := $(patsubst tests/cuda/%.cpp,$(BUILD)/objects/emulator/%.o,$(wildcard tests/cuda/*.cpp))
# With a threshold of 0 every access calls AddressSanitizer, where the emulator looks at it too.
CUDA_COMPILE = $(CXX) $(EMULATED_LANGUAGE) $(CXX_WARNINGS) -fPIC -fvisibility=hidden -pthread -MMD -MP $(CFLAGS) -g1 \
	--param=asan-instrumentation-with-call-threshold=0 --param=asan-use-after-return=0
CUDA_LINK = $(CXX) -pthread $(CFLAGS) $(LDFLAGS)
else
CUDA_LIBRARIES = $(abspath $(dir $(realpath $(NVCC)))../lib64)
# As on the CPU, a product and a sum are rounded separately.
CUDA_COMPILE = $(NVCC) -std=c++17 -Isrc -Ibackends -fmad=false '-gencode=arch=compute_80,code=[$(CUDA_TARGETS)]' -MMD -MP \
	$(addprefix -Xcompiler=,-fPIC -fvisibility=hidden -fwrapv $(CXX_WARNINGS)) $(NVCCFLAGS)
CUDA_LINK = $(NVCC) -Wno-deprecated-gpu-targets -Xlinker=--exclude-libs,ALL
CUDA_LIBS = -L$(CUDA_LIBRARIES) -Xlinker=-rpath,$(CUDA_LIBRARIES) -lcublas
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

# The emulator's functions are exported, so that a test can play a host with CUDA code of its own.
$(BUILD)/objects/emulator/%.o: tests/cuda/%.cpp backends/cuda/build.mk
	@mkdir -p $(@D)
	@echo 'CU $<'
	@$(CUDA_COMPILE) -fvisibility=default -fno-semantic-interposition -c $< -o $@

$(BUILD)/libmoth_cuda.so: $(CUDA_OBJECTS) $(EMULATOR)
	@echo 'LINK $@'
	@$(CUDA_LINK) -shared -Xlinker -z -Xlinker nodelete $^ $(CUDA_LIBS) -o $@
