# make         the library, the launcher and, where nvcc is found, the CUDA backend, in $(BUILD); installs nothing
# make demo    trains on Fashion-MNIST under the profiler; DEVICE=cuda does so on a GPU
# make check   the C and Lua tests, once
# make test    all the tests; also test-cuda, test-sanitized, test-luajit, and the platforms of tools/platforms
# make windows    cross-compiles a zip for Windows
# make fuzz    the long runs of tools/fuzz.mk
# make bench   Moth beside PyTorch; also bench-cuda
# make gpu-kit    an archive that runs the GPU's tests and benchmark on another machine
# make install    the header, the libraries and the launcher, under $(DESTDIR)$(PREFIX); also uninstall and rock
# make game    plays examples/love; make engine runs examples/engine
# make reference  rewrites docs/ops.md, annotations/ and tools/selection/needs.mk from the op table
# make lint    the formatters, linters and type checker; make format rewrites the files
#
# OPS, DTYPES, BACKENDS, SMALL and others choose what a build keeps; see tools/selection/build.mk.
# The tests, demo, game, fuzz, bench and lint install what they lack, by tools/setup.sh.

BUILD ?= build
TOOLS ?= build/tools
# A small op crosses many files, so the library is optimised as a whole.
# On x86, GCC would clear a small struct by `rep stos`, which takes a tenth of a small op to start.
LTO ?= $(if $(IS_CLANG),-flto=thin,-flto=auto $(if $(IS_SMALL),,$(if $(filter x86_64%,$(MACHINE)),-mstringop-strategy=libcall)))
PKG_CONFIG ?= pkg-config
HOST_CC ?= $(CC)
OBJCOPY ?= objcopy
JOBS ?= $(shell nproc)

MACHINE := $(shell $(CC) -dumpmachine 2>/dev/null)
IS_CLANG := $(findstring clang,$(shell $(CC) --version 2>/dev/null))
IS_WINDOWS := $(findstring mingw,$(MACHINE))

include tools/selection/build.mk

CFLAGS ?= $(if $(IS_SMALL),-Os,-O3 -g)
# Beside AVX2, the portable loops serve only processors from before 2013, and at -O2 they are half the size.
SIMD_FLAGS_portable = $(if $(and $(filter avx2,$(SIMD_LEVELS)),$(filter -O3,$(CFLAGS))),-O2 -ftree-vectorize)
# On Windows, GCC does not align the stack for the wide vectors that it keeps there.
UNALIGNED_STACK := $(if $(IS_WINDOWS),-Wa$(comma)-muse-unaligned-vector-move)
SIMD_FLAGS_avx2 := -mavx2 -mfma
SIMD_FLAGS_avx512 := -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mprefer-vector-width=512

# Debian keeps each build of OpenBLAS in a folder of its own. The OpenMP one starts no threads as it loads and
# may be called from several at once, so it is preferred.
BLAS_SEARCH = $(PKG_CONFIG_PATH):/usr/lib/$(MACHINE)/openblas-openmp/pkgconfig
BLAS_FOLDER = $(shell PKG_CONFIG_PATH=$(BLAS_SEARCH) $(PKG_CONFIG) --variable=libdir openblas 2>/dev/null)
LUAJIT_CFLAGS = $(patsubst -I%,-isystem %,$(shell $(PKG_CONFIG) --cflags luajit 2>/dev/null))
LUAJIT_LIBS = $(shell $(PKG_CONFIG) --libs luajit)

# Integers wrap, as in PyTorch. Without contraction, a result is the same with and without FMA.
LANGUAGE = -std=c11 -D_GNU_SOURCE -DMOTH_BUILDING -Isrc -Ibackends $(LUAJIT_CFLAGS) -fwrapv -fopenmp-simd -ffp-contract=off \
	-fno-math-errno -fno-trapping-math
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wno-missing-field-initializers
# A loop that is marked for vectors may have a call in it, and some flags are for ELF alone.
CLANG_QUIET := $(if $(IS_CLANG),-Wno-pass-failed -Wno-unused-command-line-argument)
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(CLANG_QUIET) -fPIC -fvisibility=hidden -fno-semantic-interposition -fno-plt -pthread -MMD -MP \
	$(SELECTION) $(SECTIONS) $(UNWINDING) $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) -pthread $(DROP_UNUSED) $(CFLAGS) $(LDFLAGS)
LIBS := -lm -ldl

# CMakeLists.txt reads these lists, LANGUAGE and the flags of the SIMD levels; see tools/cmake/lists.cmake.
ALL_SOURCES := $(wildcard src/base/*.c src/core/*.c src/ops/*.c src/graph/*.c src/interop/*.c src/lua/*.c \
	backends/*.c backends/cpu/*.c backends/cpu/*/*.c backends/sparse/*.c)
SOURCES := $(filter-out %loops.c $(LEFT_OUT_SOURCES),$(ALL_SOURCES))
LOOPS := $(wildcard backends/cpu/*/*loops.c)
LOOP_OBJECTS := $(foreach level,$(SIMD_LEVELS),$(LOOPS:%.c=$(BUILD)/objects/%/$(level).o))
OBJECTS := $(SOURCES:%.c=$(BUILD)/objects/%.o) $(LOOP_OBJECTS)
LAUNCHER := $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard src/launcher/*.c))
FAMILIES := $(filter-out %/init.lua,$(filter $(wildcard lua/builtins/*.lua),$(EMBEDDED)))
LIBRARY := $(BUILD)/objects/moth.o $(if $(EMBEDDED),$(BUILD)/objects/scripts.o)

MAKEFLAGS += --no-builtin-rules

.PHONY: all core requirements
.DELETE_ON_ERROR:
.SECONDARY:

all: core cuda

core: $(BUILD)/libmoth.so $(if $(EMBEDDED),$(BUILD)/moth $(BUILD)/moth.so)

requirements:
	@CC='$(CC)' BLAS=$(HAS_BLAS) PKG_CONFIG='$(PKG_CONFIG)' PKG_CONFIG_PATH='$(BLAS_SEARCH)' tools/requirements.sh

$(BUILD)/objects/%.o: %.c Makefile $(SELECTED) | requirements
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(COMPILE) $(LTO) -c $< -o $@

.SECONDEXPANSION:
$(LOOP_OBJECTS): $(BUILD)/objects/%.o: $$(*D).c Makefile $(SELECTED) | requirements
	@mkdir -p $(@D)
	@echo 'CC $< ($(*F))'
	@$(COMPILE) -DLEVEL=$(*F) $(SIMD_FLAGS_$(*F)) $(UNALIGNED_STACK) $(if $(IS_SMALL),-O2) -c $< -o $@

$(BUILD)/objects/backends/cpu/blas.o: CPPFLAGS += $(if $(BLAS_FOLDER),-DBLAS_PATH='"$(BLAS_FOLDER:/=)/libopenblas.so.0"')

$(BUILD)/objects/embed: tools/embed.c | requirements
	@mkdir -p $(@D)
	@echo 'CC $<'
	@$(HOST_CC) $(LANGUAGE) $(WARNINGS) $< $(LUAJIT_LIBS) -o $@

$(BUILD)/objects/scripts.o: $(BUILD)/objects/embed tools/index.lua $(EMBEDDED) $(sort $(dir $(LUA_FILES))) $(SELECTED)
	@echo 'EMBED lua/'
	@$< --run tools/index.lua $(FAMILIES) >$(@D)/index.lua
	@$< $(if $(IS_SMALL),--strip) $(EMBEDDED) $(if $(FAMILIES),lua/builtins/support/index.lua=$(@D)/index.lua) >$(@:.o=.c)
	@$(COMPILE) -c $(@:.o=.c) -o $@

# One library serves C hosts and Lua. Its references to Lua are weak, so it needs LuaJIT only where the host has it.
$(BUILD)/objects/moth.o: $(OBJECTS)
	@echo 'LINK $@'
	@$(CC) $(SECTIONS) $(CFLAGS) -fPIC $(LTO) $(if $(IS_CLANG),,$(if $(LTO),-flinker-output=nolto-rel)) -r -nostdlib $^ -o $@ \
		$(if $(IS_WINDOWS),,-Wl,--unique && $(OBJCOPY) --wildcard --weaken-symbol='lua_*' --weaken-symbol='luaL_*' $@)

$(BUILD)/moth: $(LAUNCHER) $(LIBRARY)
	@echo 'LINK $@'
	@$(LINK) $(LTO) -rdynamic $^ $(LUAJIT_LIBS) $(LIBS) -o $@

# It is never unloaded, since its threads would outlive it.
$(BUILD)/libmoth.so: $(LIBRARY)
	@echo 'LINK $@'
	@$(LINK) -shared -Wl,-z,nodelete,-soname,libmoth.so $^ $(LIBS) -o $@

$(BUILD)/moth.so: $(BUILD)/libmoth.so
	@ln -sf libmoth.so $@

include $(sort $(wildcard backends/*/build.mk)) $(sort $(wildcard tools/*.mk examples/*/build.mk)) $(wildcard tools/platforms/*.mk)
-include $(shell find $(BUILD)/objects -name '*.d' 2>/dev/null)
