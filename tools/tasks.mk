# The tasks that the Makefile lists. Each installs what it lacks, and only then builds, in a make of its own.

.PHONY: demo check test test-cuda test-sanitized test-luajit programs emulated small reference lint run-lint lint-lua format clean

# These hand absolute paths to make and to pkg-config, which split them at a space.
ifneq ($(and $(word 2,$(CURDIR)),$(filter check test% bench% programs,$(MAKECMDGOALS))),)
$(error the tests and the benchmark need a path without spaces; move the clone from '$(CURDIR)')
endif

DEVICE = cpu
# On a machine that has what a task needs by other means, SETUP=true installs nothing.
SETUP ?= tools/setup.sh
SUBMAKE = $(MAKE) --no-print-directory -j$(JOBS)
TEST = $$(test ! -d $(TOOLS)/readers || echo env MOTH_PYTHON=$(abspath $(TOOLS))/readers/bin/python) tools/test.sh
C_TESTS = $(basename $(wildcard tests/*_test.c))
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer
EMULATED = $(BUILD)/emulated

demo:
	@$(SETUP) demo $(TOOLS)
	@$(SUBMAKE) -s core $(if $(filter cuda%,$(DEVICE)),cuda)
	$(BUILD)/moth --mode profile:top=10 examples/fashion_mnist.lua --device $(DEVICE)

check:
	@$(SETUP) test $(TOOLS)
	@$(SUBMAKE) core programs
	@$(TEST) c=$(BUILD) once=$(BUILD)

test:
	@$(SETUP) test $(TOOLS)
	@$(SUBMAKE) all programs mpi-programs emulated small tsan
	@$(TEST) $(addsuffix =$(BUILD),c lua native commands lockstep builds hosts game distributed models manual) \
		$(addsuffix =$(EMULATED),emulator cuda-host cuda chunks kit)

test-cuda:
	@$(SETUP) test-cuda $(TOOLS)
	@$(SUBMAKE) all $(if $(NVCC),$(BUILD)/tests/cuda/host_test)
	@$(BUILD)/moth -e 'print("Testing on " .. require("moth").cuda.get_device_name())'
	@MOTH_LARGE=1 $(TEST) $(addsuffix =$(BUILD),cuda-host cuda chunks)

test-sanitized:
	@$(SETUP) test $(TOOLS)
	@$(SUBMAKE) emulated
	@$(TEST) $(addsuffix =$(EMULATED),c lua native commands)

# All of Moth under the sanitizers, with an emulated GPU. It is for the tests alone, so it has AVX-512 only
# where that can run.
emulated:
	@$(MAKE) --no-print-directory all programs $(EMULATED)/moth-gpu-kit/run BUILD=$(EMULATED) EMULATE_CUDA=1 LTO= \
		SIMD='$(filter-out $(if $(shell grep -s -m1 avx512f /proc/cpuinfo),,avx512),$(SIMD))' CFLAGS='-O1 -g1 $(SANITIZERS)'

small:
	@$(MAKE) --no-print-directory core BUILD=$(BUILD)/small SMALL=1 OPS='matmul add relu' DTYPES=float32 CFLAGS=-Os

# The same launcher on a current LuaJIT, which has the same soname as Debian's.
test-luajit:
	@$(SETUP) test-luajit $(TOOLS)
	@$(SUBMAKE) core plugins
	@mkdir -p $(TOOLS)/luajit/only
	@ln -sf ../lib/libluajit-5.1.so.2 $(TOOLS)/luajit/only/
	@export LD_LIBRARY_PATH=$(abspath $(TOOLS))/luajit/only; $(BUILD)/moth --version && $(TEST) $(addsuffix =$(BUILD),once native commands)

programs: $(addprefix $(BUILD)/,$(C_TESTS) $(if $(EMULATE_CUDA),tests/cuda/emulator_test tests/cuda/host_test))

# The C tests link the objects rather than the library, so that they can reach the core's own functions.
$(BUILD)/tests/%: $(BUILD)/objects/tests/%.o $(LIBRARY)
	@mkdir -p $(@D)
	@echo 'LINK $@'
	@$(LINK) $(LTO) -rdynamic $^ $(shell $(PKG_CONFIG) --libs cmocka) $(LUAJIT_LIBS) $(LIBS) -o $@

# A C test holds Moth itself, and so seeks these libraries in its own folder.
.PHONY: test-libraries
programs: test-libraries
test-libraries: fft protobuf
	@mkdir -p $(BUILD)/tests
	@$(foreach each,$(notdir $(FFT_LIBRARY) $(PROTOBUF_LIBRARY)),ln -sf ../$(each) $(BUILD)/tests/$(each);)

$(BUILD)/objects/tests/cuda/%.o: tests/cuda/%.cu
	@mkdir -p $(@D)
	@echo 'CU $<'
	@$(CUDA_COMPILE) -c $< -o $@

$(BUILD)/tests/cuda/emulator_test: $(BUILD)/objects/tests/cuda/emulator_test.o $(EMULATOR)
	@mkdir -p $(@D)
	@echo 'LINK $@'
	@$(CUDA_LINK) $^ -o $@

$(BUILD)/tests/cuda/host_test: $(BUILD)/objects/tests/cuda/host_test.o $(BUILD)/libmoth.so $(BUILD)/libmoth_cuda.so
	@mkdir -p $(@D)
	@echo 'LINK $@'
	@$(CUDA_LINK) $< -L$(BUILD) -Xlinker -rpath -Xlinker $(abspath $(BUILD)) $(if $(EMULATE_CUDA),-lmoth_cuda) -lmoth \
		$(shell $(PKG_CONFIG) --libs cmocka) -o $@

reference: core
	$(BUILD)/moth tools/reference.lua
	$(BUILD)/moth tools/selection/needs.lua >$(BUILD)/needs.mk && mv $(BUILD)/needs.mk tools/selection

C_FILES = $(shell find src backends examples tests tools -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
LUA_FOLDERS := lua spec examples bench tools

lint:
	@$(SETUP) lint $(TOOLS)
	@$(SUBMAKE) run-lint

run-lint: lint-lua $(patsubst %,tidy/%,$(filter %.cu %.cpp,$(C_FILES)) $(filter %.c,$(C_FILES)))
	@echo 'clang-format'
	@clang-format --dry-run --Werror $(C_FILES)

# lua-language-server finds `moth.x` only under a folder named moth, and passes in silence where it cannot.
lint-lua:
	$(TOOLS)/lint/bin/stylua --check $(LUA_FOLDERS)
	luacheck --quiet $(LUA_FOLDERS)
	@rm -rf $(BUILD)/typed && mkdir -p $(BUILD)/typed
	@cp -r .luarc.json annotations examples bench tools $(BUILD)/typed && cp -r lua $(BUILD)/typed/moth
	$(TOOLS)/lint/bin/lua-language-server --check=$(BUILD)/typed --checklevel=Warning --logpath=$(BUILD)/typed/log

# CUDA is checked as the emulator compiles it.
tidy/%:
	@echo 'clang-tidy $*'
	@output=$$(clang-tidy --quiet $* -- $(if $(filter %.c,$*),$(LANGUAGE) $(WARNINGS),$(EMULATED_LANGUAGE) $(CXX_WARNINGS)) \
		2>&1) || { echo "$$output"; exit 1; }

format:
	@$(SETUP) lint $(TOOLS)
	clang-format -i $(C_FILES)
	$(TOOLS)/lint/bin/stylua $(LUA_FOLDERS)

clean:
	$(if $(findstring ^$(patsubst %/,%,$(abspath $(BUILD)))/,^$(CURDIR)/),$(error BUILD='$(BUILD)' holds the sources, so nothing is removed))
	rm -rf $(filter-out $(TOOLS),$(wildcard $(BUILD)/*))
