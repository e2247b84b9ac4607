# The engine, on the static library, and the build that runs it under ThreadSanitizer.

.PHONY: engine tsan

engine: $(BUILD)/engine
	$< examples/engine/step.lua

$(BUILD)/engine: $(patsubst %.c,$(BUILD)/objects/%.o,$(wildcard examples/engine/*.c)) $(BUILD)/libmoth.a
	@echo 'LINK $@'
	@$(LINK) $(LTO) $^ $(LUAJIT_LIBS) $(LIBS) -o $@

programs: $(BUILD)/engine

# The SIMD levels differ only in their loops, which share nothing between threads.
tsan:
	@$(MAKE) --no-print-directory $(addprefix $(BUILD)/tsan/,engine paths $(patsubst %,tests/%_test,threads jobs registry manners)) \
		BUILD=$(BUILD)/tsan SIMD=portable LTO= CFLAGS='-O0 -g1 -fsanitize=thread'
