# The native libraries and programs that the tests and the benchmark build against Moth.

.PHONY: plugins

INSTALLED = $(abspath $(BUILD))/tests/installed
PLUGINS := $(basename $(notdir $(wildcard tests/plugins/*)))

programs: plugins

plugins: $(PLUGINS:%=$(BUILD)/tests/plugins/lib%.so) $(INSTALLED)/plugin/libparticles.so

$(BUILD)/tests/plugins/lib%.so: tests/plugins/%.c src/moth.h
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(CC) -std=c11 -Wpedantic -Isrc $(WARNINGS) $(CFLAGS) -shared -fPIC $< -o $@

$(BUILD)/tests/plugins/lib%.so: tests/plugins/%.cpp src/moth.h
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(CC) -std=c++11 -Wpedantic -Isrc $(CXX_WARNINGS) $(CFLAGS) -fno-exceptions -shared -fPIC $< -o $@

# A copy of the example is built by its own Makefile, which finds only the installed header.
$(INSTALLED)/plugin/libparticles.so: $(wildcard examples/plugin/*) $(BUILD)/moth $(BUILD)/moth.so $(BUILD)/libmoth.a \
		tools/package.mk $(wildcard tools/package/*)
	@rm -rf $(INSTALLED)
	@$(MAKE) --no-print-directory -o all install NVCC= PREFIX=$(INSTALLED) DESTDIR=
	@cp -r examples/plugin $(@D)
	@PKG_CONFIG_PATH=$(INSTALLED)/lib/pkgconfig $(MAKE) -s -B -C $(@D) CFLAGS='$(CFLAGS) $(WARNINGS)'

# Each side of bench/typed.lua. TORCH is a conda environment with PyTorch.
TORCH ?= $(abspath $(TOOLS))/torch

.PHONY: bench-programs
bench-programs: $(BUILD)/bench/typed_add $(BUILD)/bench/torch_add

$(BUILD)/bench/typed_add: bench/typed_add.c bench/best.h $(BUILD)/libmoth.so
	@mkdir -p $(@D)
	@$(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) $< -L$(BUILD) -Wl,-rpath,$(abspath $(BUILD)) -lmoth -o $@

$(BUILD)/bench/torch_add: bench/torch_add.cpp bench/best.h
	@mkdir -p $(@D)
	@$(CXX) -std=c++17 -O2 -isystem $(TORCH)/include $< -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -ltorch_cpu -lc10 \
		-Wl,--allow-shlib-undefined -o $@
