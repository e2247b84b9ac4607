# Arm, clang, musl and macOS. Each builds in a folder of its own under $(BUILD).

.PHONY: test-arm arm test-clang test-musl macos

ARM_LIBRARIES = $(abspath $(TOOLS))/arm/usr/lib/aarch64-linux-gnu
ARM_SUITES ?= c core lockstep
ON_ARM = MOTH_RUNNER='tools/platforms/arm.sh run $(TOOLS)/arm' MOTH_CPATH='$(ARM_LIBRARIES)/lua/5.1/?.so'

test-arm:
	@$(SETUP) test-arm $(TOOLS)
	@$(SUBMAKE) arm
	@$(ON_ARM) tools/test.sh $(addsuffix =$(BUILD)/arm,$(ARM_SUITES))

arm:
	@$(MAKE) --no-print-directory $(addprefix $(BUILD)/arm/,libmoth.so moth $(C_TESTS)) test-libraries BUILD=$(BUILD)/arm \
		HOST_CC='$(CC)' CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ OBJCOPY=aarch64-linux-gnu-objcopy LTO= \
		CFLAGS='-O2 -Werror' LDFLAGS=-L$(ARM_LIBRARIES) BLAS_FOLDER=$(ARM_LIBRARIES)/openblas-pthread

test-clang:
	@$(SETUP) test-clang $(TOOLS)
	@$(SUBMAKE) core programs BUILD=$(BUILD)/clang CC=clang CXX=clang++
	@$(TEST) $(addsuffix =$(BUILD)/clang,c once native lockstep)

FOR_MUSL = $(abspath $(TOOLS))/musl
# Debian has neither OpenBLAS nor a C++ library for musl, which also lacks ucontext. The reference of elementary_spec is
# the C library, and musl's acosh gives numbers where there are none.
NOT_ON_MUSL := $(patsubst %,tests/%_test,blas manners stack) \
	$(patsubst %,spec/%_spec,builtins/elementary builtins/fourier builtins/linalg nn/init onnx/operators wrappers/grad \
	wrappers/wrappers_together)
test-musl:
	@$(SETUP) test-musl $(TOOLS)
	@$(SUBMAKE) core $(addprefix $(BUILD)/musl/,$(filter-out $(NOT_ON_MUSL),$(C_TESTS))) BUILD=$(BUILD)/musl HOST_CC='$(CC)' CC=musl-gcc \
		CPPFLAGS='-idirafter /usr/include' LDFLAGS='-L$(FOR_MUSL) -Wl,-rpath,$(FOR_MUSL)' BLAS_FOLDER= POCKETFFT= \
		NANOPB=$(FOR_MUSL)/libprotobuf-nanopb.a
	@MOTH_CPATH='$(FOR_MUSL)/?.so' MOTH_SKIP='$(NOT_ON_MUSL)' tools/test.sh $(addsuffix =$(BUILD)/musl,c main lockstep)

MACOS_TARGET ?= aarch64-macos
macos:
	@$(SETUP) macos $(TOOLS)
	@$(SUBMAKE) $(BUILD)/$(MACOS_TARGET)/libmoth.dylib BUILD=$(BUILD)/$(MACOS_TARGET) HOST_CC='$(CC)' \
		CC='$(TOOLS)/zig/bin/zig cc -target $(MACOS_TARGET)' CFLAGS=-O3 LTO= BLAS_FOLDER=

# The host gives LuaJIT's functions as the library loads, and the check is that no other is left to it.
$(BUILD)/libmoth.dylib: $(OBJECTS) $(filter %/scripts.o,$(LIBRARY))
	@echo 'LINK $@'
	@$(CC) $(CFLAGS) $(LTO) $(LDFLAGS) -shared -Wl,-dead_strip,-undefined,dynamic_lookup,-install_name,@rpath/$(@F) $^ -o $@
	@llvm-nm -mu $@ >$@.imports && ! grep -v -e '(from libSystem)' -e ' _luaL\?_' $@.imports
